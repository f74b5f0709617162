"""The authors' released checkpoint and their inference (WangLiwen1994/DeepRelight)."""

import re
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_UNIT_NAMES = {
    "conv1": "project",
    "conv2": "back",
    "conv3": "project_residual",
    "local_weight1": "weigh_input",
    "local_weight2": "weigh_projection",
}
_DOWN_BLOCK_COUNT = 4
_RESIDUAL_BLOCK_COUNT = 9
# Patterns of released keys and their replacements, applied in order.
_KEY_REPLACEMENTS: list[tuple[str, Any]] = [
    (r"^toHDR_channel\.1", "renderer.lift_scene.0"),
    (r"^estLight_channel\.1", "renderer.lift_shadow.0"),
    (r"^comb\.branch(\d)\.conv", lambda match: f"renderer.scales.{int(match[1]) - 1}.0"),
    (r"^comb\.fusion\.mergeFeather\.conv", "renderer.describe.0"),
    (r"^comb\.fusion\.fc", "renderer.gate"),
    (r"^comb\.fusion\.outlayer\.conv", "renderer.reduce.0"),
    (r"^out\.1", "renderer.paint.0"),
    (r"^toHDR\.", "scene."),
    (r"^estLight\.", "generator."),
    (r"\.inlayer\.1", ".stem.0"),
    (r"\.shortconect\.1", ".merge.0"),
    (r"\.(out\.1|decoder\.5)", ".head.0"),
    (r"\.encoder\.", ".body."),
    (r"\.manipulate\.(\d)", lambda match: f".body.{_DOWN_BLOCK_COUNT + int(match[1])}"),
    (
        r"\.decoder\.(\d)",
        lambda match: f".body.{_DOWN_BLOCK_COUNT + _RESIDUAL_BLOCK_COUNT + int(match[1])}",
    ),
    (r"\.conv_block\.1", ".layers.0.0"),
    (r"\.conv_block\.5", ".layers.1"),
    (rf"\.({'|'.join(_UNIT_NAMES)})\.(de)?conv", lambda match: f".{_UNIT_NAMES[match[1]]}.0"),
]
# Each pass's first row and column, its weight, and its padding: top, bottom, left and right. The
# released code runs the first phase twice, and never the fourth.
_PASSES = [((0, 0), 2, (0, 1, 0, 1)), ((0, 1), 1, (0, 1, 1, 0)), ((1, 0), 1, (1, 0, 1, 0))]


def is_released_state_dict(state_dict: dict[str, Tensor]) -> bool:
    return any(key.startswith(("toHDR.", "estLight.")) for key in state_dict)


def convert_released_key(key: str) -> str:
    """Return the key in `DRN`'s state dict for `key` of the released checkpoint."""
    for pattern, replacement in _KEY_REPLACEMENTS:
        key = re.sub(pattern, replacement, key)
    return key


def relight_in_four_passes(relight: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Relight every second row and column, and average the upsampled, truncated predictions.

    Args:
        relight: Maps images from 0 to 1, with sides that are multiples of 16, to predictions.
        source: N x 3 x H x W from 0 to 1, of any size.

    Returns:
        N x 3 x H x W from 0 to 1, in steps of 1/255.
    """
    height, width = source.shape[-2:]
    bottom, right = (max(64 - side, -side % 32) for side in (height, width))
    padded = functional.pad(source, (0, right, 0, bottom), "replicate")
    upsampled_size = (width + right - 1, height + bottom - 1)
    totals = np.zeros((len(source), height + bottom, width + right, 3), np.int32)
    for (row, column), weight, border in _PASSES:
        levels = (relight(padded[..., row::2, column::2]) * 255).clamp(0, 255).byte()
        for index, image in enumerate(levels.permute(0, 2, 3, 1).contiguous().cpu().numpy()):
            upsampled = cv2.resize(image, upsampled_size)
            bordered = cv2.copyMakeBorder(upsampled, *border, cv2.BORDER_REPLICATE)
            totals[index] += weight * bordered.astype(np.int32)
    mean_levels = torch.from_numpy(totals[:, :height, :width] // 4).permute(0, 3, 1, 2)
    return (mean_levels / 255).to(source.device)
