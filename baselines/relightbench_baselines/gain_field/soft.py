"""The branch of `gain-field` for photographs, whose light is soft and mostly indirect.

It predicts a smooth gain field for each of the 25 flash directions of Multi-Illumination. It has
no offset and no fill, so it cannot add haze, and a dark object stays dark.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench.runner.pretrained import Pretrained
from relightbench_baselines.common.layers import (
    Residual,
    Sequential,
    TensorModule,
    append_coordinates,
    append_norm_relu,
    concat_channels,
    create_conv,
    create_output_conv,
    initialise_to_zero,
    pool_globally,
    resize_features,
)

SOFT_SIZE = 96  # the side of the input
FLASH_COUNT = 25
# The flash that each flash becomes when the image is mirrored horizontally.
MIRRORED_FLASHES = (
    1, 0, 3, 2, 4, 5, 7, 6, 9, 8, 10, 17, 16, 15, 14, 13, 12, 11, 23, 24, 21, 20, 22, 18, 19,
)  # fmt: skip
# The flash whose bounced light comes from N, NE, E and so on, where S is behind the camera.
_COMPASS_FLASHES = (5, 15, 18, 1, 10, 0, 23, 13)
# The model is overconfident on photographs, so its probabilities and gains are damped.
_GUIDE_TEMPERATURE = 1.5
_GUIDED_STRENGTH = 0.5
_MAX_LOG_GAIN = 1.8
_WIDTH = 64
_EMBEDDING_SIZE = 192
_GRID_SIZE = 4


class _BasicBlock(TensorModule):
    """A block of ResNet-18 with the parameter names of timm, which is slow to import."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = create_conv(inputs, outputs, 3, stride, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = create_conv(outputs, outputs, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = Sequential()
        if stride > 1:
            self.downsample.append(create_conv(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        return (residual + self.downsample(features)).relu()


def create_resnet() -> nn.Sequential:
    """Return the first three stages of ResNet-18, which reduce the resolution 16 times."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=create_conv(3, 64, 7, 2, bias=False),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=Sequential(_BasicBlock(64, 64), _BasicBlock(64, 64)),
        layer2=Sequential(_BasicBlock(64, 128, 2), _BasicBlock(128, 128)),
        layer3=Sequential(_BasicBlock(128, 256, 2), _BasicBlock(256, 256)),
    )
    return nn.Sequential(layers)


def _create_layer(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> Sequential:
    convolution = create_conv(inputs, outputs, size, stride, dilation=dilation, bias=False)
    return append_norm_relu(convolution, nn.BatchNorm2d)


class SoftPrediction(NamedTuple):
    """The output of `SoftBranch` for N images."""

    log_gains: Tensor  # N x FLASH_COUNT x 3 x H/8 x W/8
    flash_logits: Tensor  # N x FLASH_COUNT, for the light of the image itself
    hard_light_logits: Tensor  # N; positive if the image has one hard light, as in VIDIT


class SoftBranch(nn.Module):
    """Maps N x 3 x H x W images in [0, 1] to a `SoftPrediction`."""

    mirrored_flashes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Pretrained("resnet18.a1_in1k", create_resnet())
        # The frozen backbone is nearly invariant to illumination, so these layers read that.
        self.shading = Sequential(
            _create_layer(7, 16, stride=2),
            _create_layer(16, 32, stride=2),
            _create_layer(32, _WIDTH, stride=2),
            Residual(_create_layer(_WIDTH, _WIDTH)),
        )
        self.down = _create_layer(_WIDTH, 96, stride=2)
        self.coarse_content = Sequential(nn.Dropout(0.2), _create_layer(256, 96, 1))
        self.coarse = Sequential(Residual(_create_layer(96, 96)), Residual(_create_layer(96, 96)))
        self.reduce = _create_layer(96, 24, 1)
        self.embed = Sequential(
            nn.Dropout(0.1), nn.Linear(24 * _GRID_SIZE**2 + 96, _EMBEDDING_SIZE), nn.ReLU()
        )
        self.flash_head = nn.Linear(_EMBEDDING_SIZE, FLASH_COUNT)
        self.gate = nn.Linear(_EMBEDDING_SIZE, 1)
        self.modulation = initialise_to_zero(nn.Linear(_EMBEDDING_SIZE, 2 * _WIDTH))
        self.lift = create_conv(96, _WIDTH, 1)
        self.fine_content = Sequential(nn.Dropout(0.2), _create_layer(128, _WIDTH, 1))
        self.fine = Sequential(
            Residual(_create_layer(_WIDTH, _WIDTH, dilation=2)),
            Residual(_create_layer(_WIDTH, _WIDTH)),
        )
        self.head = Sequential(initialise_to_zero(create_output_conv(_WIDTH, 4 * FLASH_COUNT, 1)))
        self.register_buffer("mirrored_flashes", torch.tensor(MIRRORED_FLASHES), persistent=False)

    def list_trainable_modules(self) -> list[nn.Module]:
        """Return all modules but the backbone, whose features must keep suiting photographs."""
        return [module for module in self.children() if module is not self.backbone]

    def predict(self, image: Tensor) -> SoftPrediction:
        """Average the predictions for `image`, of any size, and for its mirror image."""
        size = (SOFT_SIZE, SOFT_SIZE)
        square = functional.interpolate(image, size, mode="bilinear", antialias=True)
        plain, mirrored = self(square), self(square.flip(3))
        return SoftPrediction(
            (plain.log_gains + mirrored.log_gains[:, self.mirrored_flashes].flip(4)) / 2,
            (plain.flash_logits + mirrored.flash_logits[:, self.mirrored_flashes]) / 2,
            (plain.hard_light_logits + mirrored.hard_light_logits) / 2,
        )

    def forward(self, image: Tensor) -> SoftPrediction:
        resnet = self.backbone.network
        features = ((image - 0.45) / 0.226).contiguous(memory_format=torch.channels_last)
        levels = []
        for layer in resnet.children():
            features = layer(features)
            levels.append(features)
        gray = image.mean(1, keepdim=True)
        inputs = append_coordinates(
            concat_channels((image + 0.03).log() + 1, 4 * gray - 2, 3 * gray**16)
        )
        shading = self.shading(inputs.contiguous(memory_format=torch.channels_last))
        coarse = self.coarse(self.down(shading) + self.coarse_content(levels[-1]))
        grid = resize_features(self.reduce(coarse), (_GRID_SIZE, _GRID_SIZE))
        embedding = self.embed(concat_channels(grid.flatten(1), pool_globally(coarse)))

        fine = shading + self.fine_content(levels[-2])
        fine = fine + resize_features(self.lift(coarse), fine)
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        field = self.head(self.fine(torch.addcmul(shift, fine, 1 + scale)))
        brightness, color = field.unflatten(1, (FLASH_COUNT, 4)).split([1, 3], 2)
        log_gains = _MAX_LOG_GAIN * ((0.3 * brightness + 0.05 * color) / _MAX_LOG_GAIN).tanh()
        return SoftPrediction(
            log_gains, self.flash_head(embedding).float(), self.gate(embedding).float()[:, 0]
        )


def compute_guided_gain(log_gains: Tensor, guide_logits: Tensor) -> Tensor:
    """Return the N x 3 x h x w gain for the light of a guide, whose flash is uncertain."""
    probabilities = (guide_logits / _GUIDE_TEMPERATURE).softmax(1)
    return (_GUIDED_STRENGTH * torch.einsum("nk,nkchw->nchw", probabilities, log_gains)).exp()


def compute_directed_gain(log_gains: Tensor, degrees: float) -> Tensor:
    """Return the N x 3 x h x w gain for light from `degrees` clockwise from north.

    It keeps the exposure and the colors of the image.
    """
    index, fraction = divmod(degrees % 360 / 45, 1)
    first, second = (_COMPASS_FLASHES[(int(index) + step) % 8] for step in (0, 1))
    log_gain = log_gains[:, first].lerp(log_gains[:, second], fraction)
    # What all directions share depends on a guess of the albedo, whose errors show as blotches.
    log_gain = (log_gain - log_gains[:, _COMPASS_FLASHES].mean(1)).mean(1, keepdim=True)
    log_gain = functional.avg_pool2d(log_gain, 3, 1, 1, count_include_pad=False)
    return (log_gain - log_gain.mean((2, 3), keepdim=True)).exp().expand(-1, 3, -1, -1)
