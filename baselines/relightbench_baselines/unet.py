"""U-Net (Ronneberger et al., 2015), padded and adapted to regression."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from relightbench.runner.api import Relighter, Settings, Stage, TrainingImages, Update
from relightbench.runner.samples import Pairs
from relightbench_baselines.common.layers import (
    Sequential,
    TensorModule,
    concat_channels,
    create_double_conv,
    create_output_conv,
)
from relightbench_baselines.common.losses import create_l1_loss


class Encoder(nn.Module):
    """Maps an image to the features of five levels, finest first, with `widths` channels."""

    __call__: Callable[..., list[Tensor]]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.widths = [width << level for level in range(5)]
        self.levels = nn.ModuleList(
            create_double_conv(in_channels, out_channels, nn.BatchNorm2d, bias=False)
            for in_channels, out_channels in pairwise([3, *self.widths])
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for level in self.levels:
            outputs.append(level(functional.max_pool2d(outputs[-1], 2) if outputs else image))
        return outputs


class Decoder(TensorModule):
    """Maps five levels of features, each `width_factor` times as wide as `Encoder`'s, to RGB."""

    def __init__(self, width: int, width_factor: int = 1) -> None:
        super().__init__()
        widths = [width << level for level in (3, 2, 1, 0)]
        self.enlargers = nn.ModuleList(
            nn.ConvTranspose2d(2 * channels * (1 if index else width_factor), channels, 2, stride=2)
            for index, channels in enumerate(widths)
        )
        self.levels = nn.ModuleList(
            create_double_conv((1 + width_factor) * channels, channels, nn.BatchNorm2d, bias=False)
            for channels in widths
        )
        self.head = Sequential(create_output_conv(width, kernel_size=1))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        *skips, features = levels
        for upsample, level in zip(self.enlargers, self.levels, strict=True):
            features = level(concat_channels(skips.pop(), upsample(features)))
        return self.head(features)


class UNet(Relighter):
    """A U-Net trained with L1."""

    tracks = frozenset({1})
    size_multiple = 16
    defaults = Settings(width=64)
    quick = {"width": 12}

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__(settings, track)
        self.encoder = Encoder(settings.width)
        self.decoder = Decoder(settings.width)

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return self.decoder(self.encoder(source))

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        update = Update("unet", (self,), create_l1_loss(self.relight), self.adam())
        return [self.stage("relight", Pairs(data, self.settings), update)]
