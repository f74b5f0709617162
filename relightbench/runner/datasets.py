"""PyTorch datasets for users' own training loops. Images are 3 x H x W float32 RGB from 0 to 1."""

from functools import cached_property
from itertools import product
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from relightbench.data.cases import Picture, Split
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError, require_minimum
from relightbench.io import images
from relightbench.runner.batches import move_batch
from relightbench.runner.samples import Pairs, SceneSamples, Triples
from relightbench.runner.settings import Settings
from relightbench.runner.training_images import TrainingImages


class CaseSample(TypedDict):
    """A key is absent where the task has no such image, or the light is not known."""

    name: str
    input: NotRequired[Tensor]
    guide: NotRequired[Tensor]
    truth: NotRequired[Tensor]
    depth: NotRequired[Tensor]  # 1 x H x W, from 0 to 1
    angle: NotRequired[float]
    kelvin: NotRequired[float]


def _convert_to_tensors(arrays: dict[str, Any]) -> dict[str, Tensor]:
    """Convert one sample's arrays and labels exactly as the training loop converts a batch."""
    batch = {key: torch.from_numpy(np.array([value])) for key, value in arrays.items()}
    return {key: values[0] for key, values in move_batch(batch, torch.device("cpu")).items()}


def _read_sample(name: str, light: Any, size: int | None, **pictures: Picture | None) -> CaseSample:
    arrays = {
        role: images.shrink_to_fit(picture.read(), size) if size else picture.read()
        for role, picture in pictures.items()
        if picture
    }
    sample: dict[str, Any] = {"name": name, **_convert_to_tensors(arrays)}
    if hasattr(light, "angle"):
        sample["angle"] = float(light.angle)
        sample["kelvin"] = float(light.kelvin)
    return cast(CaseSample, sample)


class CaseDataset(Dataset[CaseSample]):
    """The fixed cases of a split. The light is the ground truth's, or on track 2 the label.

    A `train` split of a guided task is a small, fixed selection of all possible triples. To train,
    use `RelightingDataset`.

    Args:
        split: From `DataRoot.split`.
        size: The maximum length of an image's longer side; larger images are downsampled.
    """

    def __init__(self, split: Split, size: int | None = None) -> None:
        self.cases = split.cases
        self.size = size

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> CaseSample:
        case = self.cases[index]
        sample = _read_sample(
            case.name, case.light, self.size, input=case.input, guide=case.guide, truth=case.truth
        )
        if case.depth and "input" in sample:
            _, height, width = sample["input"].shape
            sample["depth"] = torch.from_numpy(case.depth.read((width, height)))[None]
        return sample


class SceneDataset(Dataset[CaseSample]):
    """Every scene under every light, as `input`; `name` is the scene's.

    Args:
        scenes: From `DataRoot.scenes`.
        size: The maximum length of an image's longer side; larger images are downsampled.
    """

    def __init__(self, scenes: Scenes, size: int | None = None) -> None:
        self.scenes = scenes
        self.size = size
        self._keys = list(product(scenes, scenes.lights))

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> CaseSample:
        name, light = self._keys[index]
        return _read_sample(name, light, self.size, input=self.scenes[name][light])


class RelightingDataset(Dataset[dict[str, Tensor]]):
    """Random training samples of one size, drawn as `train-baseline` draws them.

    A sample has `source`, `target` and, if guided, `guide`, each 3 x `size` x `size`. It also has
    `depth` if the scenes do, and on VIDIT's guided task the class indices `direction`,
    `temperature`, `guide_direction` and `guide_temperature`.

    An epoch has each scene under each light once as `source`. The guide, the target's light, the
    crop and any mirroring depend only on `seed`, the epoch and the index.

    Args:
        scenes: From `DataRoot.scenes`.
        size: The side of the square crops, at least 32. A smaller image is padded by reflection.
        resize: Whether each image's shorter side is first resized to `size`. This preserves where
            the light is in the frame, which a crop at native resolution loses.
        guided: Whether a guide from another scene gives the target's light, in place of the
            benchmark's fixed target. By default, True unless the scenes are pairs without guides.
        seed: A non-negative integer.

    Raises:
        RelightbenchError: If `size` or `seed` is out of range, or the scenes lack the images that
            `guided` needs.
    """

    def __init__(
        self,
        scenes: Scenes,
        size: int = 256,
        *,
        resize: bool = False,
        guided: bool | None = None,
        seed: int = 0,
    ) -> None:
        require_minimum("seed", seed, 0)
        lighting = scenes.lighting
        has_all_lights = not scenes.is_paired and set(lighting.lights) <= set(scenes.lights)
        has_guides = has_all_lights or "guide" in scenes.lights
        self.guided = has_guides if guided is None else guided
        if self.guided and not has_guides:
            raise RelightbenchError(
                "guided=True needs each scene under all lights, or a guide for each pair"
            )
        if not self.guided and lighting.target not in scenes.lights:
            raise RelightbenchError("guided=False needs a benchmark with a fixed target light")
        self.scenes = scenes
        self.seed = seed
        self._is_cropped = not resize
        self._settings = Settings(
            size=size,
            sources="all" if has_all_lights else "track1",
            mirror=has_all_lights and lighting.allows_mirror,
            depth=bool(scenes.depths),
        )
        # Shared memory lets `set_epoch` reach a DataLoader's persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._length = len(self._samples)

    @cached_property
    def _samples(self) -> SceneSamples:
        size = self._settings.size
        data = TrainingImages(self.scenes, size, native_size=size, is_cropped=self._is_cropped)
        return (Triples if self.guided else Pairs)(data, self._settings)

    def __getstate__(self) -> dict[str, Any]:
        """Omit `_samples`, whose closures cannot be pickled for a worker process."""
        return {key: value for key, value in vars(self).items() if key != "_samples"}

    def set_epoch(self, epoch: int) -> None:
        """Select the random draws of `epoch`. Call it before each pass over the dataset."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(self._length)[index]
        random = np.random.default_rng([self.seed, int(self._epoch), index])
        return _convert_to_tensors(self._samples.draw(index, random))
