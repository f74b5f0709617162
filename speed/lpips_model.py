"""Builds the lpips package's model for the peers."""

from pathlib import Path
from typing import Any

import lpips
import torch


def load_lpips(weights_path: str, spatial: bool = False) -> Any:
    """Build the AlexNet model from local files, so that nothing is downloaded while it is timed."""
    model = lpips.LPIPS(pnet_rand=True, pretrained=False, spatial=spatial, verbose=False)
    # The package's own heads predate torch 1.6, and current torch reads those only as pickles.
    heads_path = Path(lpips.__file__).parent / "weights" / "v0.1" / "alex.pth"
    heads = torch.load(heads_path, map_location="cpu", weights_only=False)
    model.load_state_dict(heads, strict=False)
    state = torch.load(weights_path, weights_only=True)
    model.net.load_state_dict(
        {key: state["features." + key.partition(".")[2]] for key in model.net.state_dict()}
    )
    return model.eval().requires_grad_(False)
