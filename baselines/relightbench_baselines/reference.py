"""References that any learned method should beat."""

import torch
from torch import Tensor

from relightbench.benchmarks.vidit import LIGHTS
from relightbench.runner.api import (
    ANY_SIZE,
    Estimator,
    Relighter,
    Settings,
    TrainingImages,
    draw_batch,
    move_batch,
)
from relightbench.runner.samples import create_relighting_samples

_FIT_BATCH_SIZE = 64


class Copy(Relighter):
    """The input, unchanged."""

    tracks = frozenset({1, 3})
    defaults = Settings(inference_size=ANY_SIZE)
    quick = {"inference_size": ANY_SIZE}
    is_trainable = False

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        return source


def _compute_colour_descriptors(source: Tensor, guide: Tensor | None) -> Tensor:
    """Return N x 1 ones; with a guide, N x 5: ones, and both images' red and blue chromaticity."""
    columns = [source.new_ones(len(source), 1)]
    if guide is not None:
        for image in (source, guide):
            means = image.mean((2, 3)) + 1e-4
            columns.append(means[:, ::2] / means.sum(1, keepdim=True) - 1 / 3)
    return torch.cat(columns, 1)


class WhiteBalance(Relighter):
    """A fitted 3 x 3 colour matrix, which moves no shadow.

    On track 3 the matrix is a linear function of the source's and the guide's mean colour.
    """

    tracks = frozenset({1, 3})
    defaults = Settings(size=64, inference_size=ANY_SIZE, sources="track1", mirror=False)
    quick = {"inference_size": ANY_SIZE}
    matrices: Tensor

    def __init__(self, settings: Settings, track: int) -> None:
        super().__init__(settings, track)
        self.register_buffer("matrices", torch.zeros(5 if self.task.has_guide else 1, 3, 3))

    def fit(self, data: TrainingImages) -> None:
        """Solve the normal equations of least squares over all training pixels."""
        samples = create_relighting_samples(self.track, data, self.settings)
        data.cache_layers()
        term_count = 3 * len(self.matrices)
        gram = torch.zeros(term_count, term_count, dtype=torch.float64)
        moments = torch.zeros(term_count, 3, dtype=torch.float64)
        for start in range(0, len(samples), _FIT_BATCH_SIZE):
            positions = range(start, min(start + _FIT_BATCH_SIZE, len(samples)))
            batch = move_batch(draw_batch(samples, positions), torch.device("cpu"))
            descriptors = _compute_colour_descriptors(batch["source"], batch.get("guide")).double()
            source = batch["source"].flatten(2).double()
            target = batch["target"].flatten(2).double()
            products = torch.einsum("ni,nj,nab->iajb", descriptors, descriptors, source @ source.mT)
            gram += products.reshape(gram.shape)
            products = torch.einsum("ni,nab->iab", descriptors, source @ target.mT)
            moments += products.reshape(moments.shape)
        self.matrices.copy_((torch.linalg.pinv(gram) @ moments).view(-1, 3, 3))

    def relight(self, source: Tensor, guide: Tensor | None) -> Tensor:
        descriptors = _compute_colour_descriptors(source, guide)
        matrix = torch.einsum("ni,iab->nab", descriptors, self.matrices)
        return torch.einsum("nahw,nab->nbhw", source, matrix)


class Random(Estimator):
    """One of the forty lights, at random."""

    is_trainable = False

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        angles, kelvins = torch.tensor(LIGHTS)[torch.randint(len(LIGHTS), (len(image),))].T
        return angles, kelvins


class Constant(Estimator):
    """North at 4500 K, as good a fixed answer as any when all lights are equally likely."""

    is_trainable = False

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(len(image)), torch.full((len(image),), 4500)
