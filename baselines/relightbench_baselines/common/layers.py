"""Layers and tensor operations on N x C x H x W features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from relightbench_baselines.common.channels_last import BilinearResize, ReflectedConv

NormFactory = Callable[[int], nn.Module]


class TensorModule(nn.Module):
    """A module whose call is typed as returning a tensor."""

    __call__: Callable[..., Tensor]


class Sequential(nn.Sequential):
    """`nn.Sequential`, with a call that is typed as returning a tensor."""

    __call__: Callable[..., Tensor]


def create_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    stride: int = 1,
    *,
    dilation: int = 1,
    reflect: bool = False,
    bias: bool = True,
) -> nn.Conv2d:
    """Return a convolution padded so that it divides height and width by `stride`.

    The padding is zeros, or with `reflect` a reflection. Other arguments are `nn.Conv2d`'s.
    """
    conv_class = ReflectedConv if reflect else nn.Conv2d
    return conv_class(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        padding=dilation * ((kernel_size - 1) // 2),
        dilation=dilation,
        bias=bias,
        padding_mode="reflect" if reflect else "zeros",
    )


class _Float32Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class _Float32ReflectedConv(_Float32Conv, ReflectedConv):
    pass


def create_output_conv(
    in_channels: int,
    out_channels: int = 3,
    kernel_size: int = 3,
    *,
    reflect: bool = False,
    bias: bool = True,
) -> nn.Conv2d:
    """Return a convolution as `create_conv` does, which runs in float32 under any autocast.

    Use it for the layer that outputs an image: bf16 cannot represent every 8-bit level, and a
    tanh in bf16 has no gradient near black.
    """
    conv_class = _Float32ReflectedConv if reflect else _Float32Conv
    return conv_class(
        in_channels,
        out_channels,
        kernel_size,
        padding=kernel_size // 2,
        bias=bias,
        padding_mode="reflect" if reflect else "zeros",
    )


def append_norm_relu(
    conv: nn.Conv2d | nn.ConvTranspose2d, norm: NormFactory | None = None
) -> Sequential:
    """Return `conv`, followed by `norm` of its output channels if given, and by ReLU."""
    norms = [norm(conv.out_channels)] if norm else []
    return Sequential(conv, *norms, nn.ReLU(inplace=True))


def create_double_conv(
    in_channels: int,
    out_channels: int,
    norm: NormFactory | None = None,
    *,
    hidden_channels: int | None = None,
    bias: bool = True,
) -> Sequential:
    """Return two 3 x 3 convolutions, each followed by `norm` and ReLU.

    `hidden_channels`, the width between them, defaults to `out_channels`.
    """
    hidden_channels = hidden_channels or out_channels
    return Sequential(
        append_norm_relu(create_conv(in_channels, hidden_channels, bias=bias), norm),
        append_norm_relu(create_conv(hidden_channels, out_channels, bias=bias), norm),
    )


class Residual(TensorModule):
    """Adds the output of `layers` to the input, which passes through `shortcut` if given."""

    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = Sequential(*layers)
        self.shortcut = Sequential(shortcut or nn.Identity())

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.layers(features)


def create_residual_block(channels: int, *extra_layers: nn.Module) -> Residual:
    """Return a residual block of convolution, ReLU, convolution and `extra_layers`."""
    first = append_norm_relu(create_conv(channels, channels))
    return Residual(first, create_conv(channels, channels), *extra_layers)


def create_basic_block(in_channels: int, out_channels: int) -> Sequential:
    """Return ResNet's basic block, with a 1 x 1 shortcut if the width changes."""
    layers = (
        append_norm_relu(create_conv(in_channels, out_channels, bias=False), nn.BatchNorm2d),
        create_conv(out_channels, out_channels, bias=False),
        nn.BatchNorm2d(out_channels),
    )
    shortcut = None
    if in_channels != out_channels:
        shortcut = create_conv(in_channels, out_channels, 1, bias=False)
    return Sequential(Residual(*layers, shortcut=shortcut), nn.ReLU())


def create_bottleneck_mlp(channels: int, reduction: int, bias: bool = True) -> Sequential:
    """Return the two linear layers of channel attention, with `channels // reduction` between."""
    hidden_channels = max(2, channels // reduction)
    return Sequential(
        nn.Linear(channels, hidden_channels, bias),
        nn.ReLU(),
        nn.Linear(hidden_channels, channels, bias),
    )


class SqueezeExcite(TensorModule):
    """Scales each channel by a gate computed from all channels' means (Hu et al., 2018)."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.gate = create_bottleneck_mlp(channels, reduction)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(pool_globally(features)).sigmoid()[..., None, None]


class Upsample(TensorModule):
    """Doubles the height and width with `resize_features`."""

    def __init__(self, mode: str, align_corners: bool | None = None) -> None:
        super().__init__()
        self.mode = mode
        self.align_corners = align_corners

    def forward(self, features: Tensor) -> Tensor:
        size = [2 * side for side in features.shape[-2:]]
        return resize_features(features, size, self.mode, self.align_corners)


def initialise_to_zero(layer: nn.Module) -> nn.Module:
    """Set every parameter of `layer` to zero, and return `layer`."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def initialise_convolutions(
    network: nn.Module, initialise_weight: Callable[[Tensor], Tensor], bias: float | None = None
) -> None:
    """Apply `initialise_weight` to each convolution of `network`, and set any `bias` given."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            initialise_weight(layer.weight)
            if bias is not None and layer.bias is not None:
                nn.init.constant_(layer.bias, bias)


def concat_channels(*features: Tensor) -> Tensor:
    return torch.cat(features, dim=1)


def pool_globally(features: Tensor) -> Tensor:
    """Return the N x C means over height and width, with a channels-last gradient."""
    return features.permute(0, 2, 3, 1).mean((1, 2))


def resize_features(
    features: Tensor,
    like: Tensor | Sequence[int],
    mode: str = "bilinear",
    align_corners: bool | None = None,
) -> Tensor:
    """Interpolate, with a backward pass that is deterministic on CUDA unless `mode` is bicubic.

    Args:
        features: N x C x H x W.
        like: The output's height and width, or a tensor that has them.
        mode: "nearest", "bilinear" or "bicubic".
        align_corners: As in `torch.nn.functional.interpolate`.

    Returns:
        The resized features, or `features` itself if it already has that size.
    """
    size = tuple(like.shape[-2:] if isinstance(like, Tensor) else like)
    if features.shape[-2:] == size:
        return features
    if features.is_cpu:
        return functional.interpolate(features, size, mode=mode, align_corners=align_corners)
    with torch.autocast("cuda", enabled=False):  # Autocast would convert to float32.
        if mode == "bilinear":
            output: Tensor = BilinearResize.apply(features, size, bool(align_corners))
            return output
        return functional.interpolate(features, size, mode=mode, align_corners=align_corners)


def tile_vectors(vectors: Tensor, like: Tensor) -> Tensor:
    """Repeat N x C `vectors` over the height and width of `like`, in channels-last layout."""
    expanded = vectors[:, None, None, :].expand(-1, *like.shape[-2:], -1)
    return expanded.contiguous().permute(0, 3, 1, 2)


def compute_normals(depth: Tensor, scale: float) -> Tensor:
    """Return N x 3 x H x W unit vectors along (-dz/dx, -dz/dy, 1).

    Args:
        depth: N x 1 x H x W.
        scale: The factor that converts `depth` to z, in pixels.
    """
    dz_dy, dz_dx = torch.gradient(depth.float() * scale, dim=(2, 3))
    return functional.normalize(concat_channels(-dz_dx, -dz_dy, torch.ones_like(dz_dy)), dim=1)


def append_coordinates(features: Tensor) -> Tensor:
    """Append two channels: each pixel's y and x, from -1 to 1."""
    axes = [torch.linspace(-1, 1, side, device=features.device) for side in features.shape[-2:]]
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).repeat(len(features), 1, 1, 1)
    return concat_channels(features, grid.permute(0, 3, 1, 2).to(features.dtype))
