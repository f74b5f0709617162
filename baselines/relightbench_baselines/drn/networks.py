"""DRN's networks, on images from -1 to 1."""

from collections.abc import Callable

from torch import Tensor, nn

from relightbench_baselines.common.channels_last import InstanceNorm
from relightbench_baselines.common.layers import (
    Residual,
    Sequential,
    TensorModule,
    append_norm_relu,
    concat_channels,
    create_bottleneck_mlp,
    create_conv,
    create_output_conv,
    pool_globally,
)

ResamplerFactory = Callable[[int, int], nn.Module]  # of input and output channels


def _append_norm(conv: nn.Conv2d | nn.ConvTranspose2d) -> Sequential:
    return append_norm_relu(conv, InstanceNorm)


def create_strided_unit(in_channels: int, out_channels: int) -> Sequential:
    """Return pix2pixHD's downsampling step, which is also DRN's down-projection."""
    return _append_norm(create_conv(in_channels, out_channels, stride=2))


def create_transposed_unit(in_channels: int, out_channels: int) -> Sequential:
    """Return pix2pixHD's upsampling step."""
    return _append_norm(
        nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
    )


def _create_up_projection(in_channels: int, out_channels: int) -> Sequential:
    return _append_norm(nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1))


class BackProjection(TensorModule):
    """Projects, projects back, and adds a projection of the residual (equations 6 and 7).

    It halves the size if `out_channels` is greater than `in_channels`, and otherwise doubles it.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        is_down = out_channels > in_channels
        create_projection = create_strided_unit if is_down else _create_up_projection
        create_back_projection = _create_up_projection if is_down else create_strided_unit
        self.project = create_projection(in_channels, out_channels)
        self.back = create_back_projection(out_channels, out_channels)
        self.project_residual = create_projection(out_channels, out_channels)
        self.weigh_input = _append_norm(create_conv(in_channels, out_channels, 1))
        self.weigh_projection = _append_norm(create_conv(out_channels, out_channels, 1))

    def forward(self, features: Tensor) -> Tensor:
        projection = self.project(features)
        residual = self.weigh_input(features) - self.back(projection)
        return self.weigh_projection(projection) + self.project_residual(residual)


def _create_residual_block(channels: int) -> Residual:
    return Residual(
        _append_norm(create_conv(channels, channels, reflect=True)),
        create_conv(channels, channels, reflect=True),
        InstanceNorm(channels),
    )


def _create_image_head(channels: int) -> Sequential:
    return Sequential(create_output_conv(channels, kernel_size=7, reflect=True), nn.Tanh())


class AutoEncoder(TensorModule):
    """Four downsampling steps, residual blocks, and four upsampling steps.

    Args:
        width: Channels at full size.
        block_count: The number of residual blocks.
        create_down: Creates a downsampling step.
        create_up: Creates an upsampling step.
        has_skip: Whether the first layer's features are merged with the last step's.
    """

    def __init__(
        self,
        width: int,
        block_count: int,
        create_down: ResamplerFactory = BackProjection,
        create_up: ResamplerFactory = BackProjection,
        has_skip: bool = False,
    ) -> None:
        super().__init__()
        widths = [width << level for level in range(4)]
        self.stem = _append_norm(create_conv(3, width, 7, reflect=True))
        self.body = Sequential(
            *(create_down(channels, 2 * channels) for channels in widths),
            *(_create_residual_block(16 * width) for _ in range(block_count)),
            *(create_up(2 * channels, channels) for channels in reversed(widths)),
        )
        self.merge = (
            append_norm_relu(create_conv(2 * width, width, reflect=True)) if has_skip else None
        )
        self.head = _create_image_head(width)

    def extract_features(self, image: Tensor) -> Tensor:
        """Return the N x `width` x H x W input of the image head."""
        shallow = self.stem(image)
        deep = self.body(shallow)
        return self.merge(concat_channels(shallow, deep)) if self.merge else deep

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.extract_features(image))


class ReRenderer(TensorModule):
    """Maps the features of the scene network and the shadow network to an image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lift_scene = append_norm_relu(create_conv(width, 2 * width, reflect=True))
        self.lift_shadow = append_norm_relu(create_conv(width, 2 * width, reflect=True))
        self.scales = nn.ModuleList(
            _append_norm(create_conv(4 * width, width // 2, dilation=dilation, reflect=True))
            for dilation in (2, 3, 4, 5, 6, 8, 10, 12)
        )
        channels = width // 2 * len(self.scales)
        self.describe = _append_norm(create_conv(channels, channels))
        self.gate = create_bottleneck_mlp(channels, 8, bias=False)
        self.reduce = _append_norm(create_conv(channels, 2 * width, 1))
        self.paint = _create_image_head(2 * width)

    def forward(self, scene: Tensor, shadow: Tensor) -> Tensor:
        shadow = self.lift_shadow(shadow)
        features = concat_channels(self.lift_scene(scene), shadow)
        multi_scale = concat_channels(*(branch(features) for branch in self.scales))
        weights = self.gate(pool_globally(self.describe(multi_scale))).sigmoid()[..., None, None]
        return self.paint(self.reduce(multi_scale * (1 + weights)) + shadow)
