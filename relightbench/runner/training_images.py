"""The training scenes at the working size, decoded once into the cache."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images, storage
from relightbench.io.images import Pixels
from relightbench.runner.layer_cache import Layer, disable_opencv_threads, load_layer, save_layer
from relightbench.runner.tile_cache import TiledImage, save_tiles
from relightbench.utils.parallel import create_progress_bar, map_in_threads
from relightbench.utils.resources import get_default_worker_count

__all__ = ["Layer", "TrainingImages"]

_CACHE_DESCRIPTION = "the decoded training set (RELIGHTBENCH_HOME moves it)"
_WORKER_BYTES_PER_PIXEL = 16


def _open_tiled_image(layer: Layer, paths: Sequence[Path], scene: int) -> Any:
    return TiledImage(paths[scene], partial(layer, scene))


class TrainingImages:
    """Provides layers: functions from a scene's index to one H x W x 3 uint8 image of it.

    A layer computes its images on demand until `cache_layers` has stored it.

    Args:
        scenes: The training scenes.
        size: The shorter side of each image, which keeps its aspect ratio.
        native_size: The usual shorter side of the files.
        code_suffix: Identifies the user's code in the cache keys of derived layers.
        is_cropped: Whether `size` is the side of random crops instead. Images then keep their
            resolution, and cached ones are `TiledImage`s, which read only the slice requested.
    """

    def __init__(
        self,
        scenes: Scenes,
        size: int,
        native_size: int,
        code_suffix: str = "",
        is_cropped: bool = False,
    ) -> None:
        self.is_cropped = is_cropped
        self.size = size
        self.native_size = native_size
        self.lights = scenes.lights
        self.lighting = scenes.lighting
        self.scene_indices: Sequence[int] = range(len(scenes))
        self.used_lights: set[Any] = set()
        self._scenes = scenes
        self._scene_names = list(scenes)
        self._code_suffix = code_suffix
        self._uncached_layers: dict[tuple[str, int], Layer] = {}
        self._cached_layers: dict[tuple[str, int], Layer] = {}

    def get_all_lights(self) -> Sequence[Any]:
        """Return the benchmark's lights, for a recipe that needs each scene under all of them.

        Raises:
            RelightbenchError: If the benchmark has only pairs.
        """
        if not self.lighting.lights and self._scenes.is_paired:
            raise RelightbenchError(
                "this method learns from each scene under many lights, and this benchmark has only "
                "pairs; choose a method that learns from pairs, such as unet, wdrn or cfrn"
            )
        return self.lighting.lights or self.lights

    def require_classes(self) -> None:
        """Raise `RelightbenchError` unless the lights have direction and temperature classes."""
        if not self.lighting.aspects:
            raise RelightbenchError(
                "this method learns to classify VIDIT's directions and temperatures, which this "
                "benchmark's lights do not have; choose another, such as cfrn or nrunet"
            )

    def under(self, light: Any) -> Layer:
        """Return the layer of all scenes under `light`.

        Raises:
            RelightbenchError: If a scene has no image under `light`.
        """
        if light not in self.lights:
            raise RelightbenchError(
                "this recipe needs the full training set, and only some of its lights are "
                "present. For VIDIT, run `relightbench data download --track 2 --split train`; "
                "methods that learn from pairs alone also take --set sources=track1 "
                "--set mirror=false"
            )
        self.used_lights.add(light)
        return self._register_layer(
            self.lighting.format_light(light), lambda scene: self._read_image(scene, light)
        )

    def get_depth_layer(self) -> Layer:
        """Return a layer of H x W x 1 floats from 0 to 1.

        Raises:
            RelightbenchError: If a scene has no depth file.
        """
        depths = self._scenes.depths
        if missing := [name for name in self._scene_names if name not in depths]:
            raise RelightbenchError(
                f"the training scenes {format_truncated_list(missing)} have no depth file; add "
                "them, or train with --set depth=false"
            )

        def read_depth(scene: int) -> Any:
            name = self._scene_names[scene]
            size = images.get_image_size(self._read_image(scene, next(iter(self._scenes[name]))))
            return depths[name].read(size)[..., None]

        return self._register_layer("depth", read_depth)

    def derived(
        self, name: str, lights: Iterable[Any], combine: Callable[[list[Pixels]], Pixels]
    ) -> Layer:
        """Return a layer that is computed from several images of each scene.

        Args:
            name: The cache key, which must differ between different `combine` functions.
            lights: The lights of the images.
            combine: Maps one scene's images, in the order of `lights`, to the new image.
        """
        layers = [self.under(light) for light in lights]
        return self._register_layer(
            name + self._code_suffix,
            lambda scene: combine([np.asarray(layer(scene)) for layer in layers]),
        )

    def with_size(self, size: int) -> Self:
        """Return the same scenes with `size` as their shorter side, at most the native one."""
        resized = copy(self)
        resized.size = min(size, self.native_size)
        return resized

    def fold(self, index: int, count: int) -> tuple[Self, Self]:
        """Split the scenes for cross-validation.

        Args:
            index: The fold, from 0 to `count - 1`.
            count: The number of folds.

        Returns:
            The training scenes, and every `count`-th scene for validation.

        Raises:
            RelightbenchError: If there are too few scenes.
        """
        training = copy(self)
        validation = copy(self)
        validation.scene_indices = self.scene_indices[index::count]
        training.scene_indices = sorted(set(self.scene_indices) - set(validation.scene_indices))
        if not validation.scene_indices or len(training.scene_indices) < 2:
            raise RelightbenchError(
                f"{len(self.scene_indices)} scenes are too few for {count} folds"
            )
        return training, validation

    def cache_layers(self, progress: bool = False) -> None:
        """Store every layer that has been requested, unless an earlier run has stored it."""
        directory = self._get_cache_directory()
        storage.remove_stale_temporary_files(directory)
        if self.is_cropped:
            self._cache_tiles(directory, progress)
        else:
            self._cache_arrays(directory, progress)

    def _cache_tiles(self, directory: Path, progress: bool) -> None:
        missing = []
        for key, layer in self._uncached_layers.items():
            paths = [directory / f"tiles-{key[0]}" / str(i) for i in range(len(self._scene_names))]
            missing += [
                (layer, scene, path) for scene, path in enumerate(paths) if not path.exists()
            ]
            self._cached_layers[key] = partial(_open_tiled_image, layer, paths)
        pixel_count = self._scenes.first_picture.read_pixel_count()
        # Photographs compress to under two bytes for each pixel.
        storage.require_free_space(directory, 2 * pixel_count * len(missing), _CACHE_DESCRIPTION)
        with disable_opencv_threads():
            map_in_threads(
                lambda task: save_tiles(task[2], task[0](task[1])),
                missing,
                worker_count=get_default_worker_count(_WORKER_BYTES_PER_PIXEL * pixel_count),
                progress_label="Decoding" if progress and missing else None,
            )

    def _cache_arrays(self, directory: Path, progress: bool) -> None:
        paths = {
            (name, size): directory / f"{size}-{name}.layer"
            for name, size in self._uncached_layers
            if (name, size) not in self._cached_layers
        }
        layers = dict(zip(paths, map_in_threads(load_layer, list(paths.values())), strict=True))
        missing = [key for key, layer in layers.items() if layer is None]
        storage.require_free_space(
            directory,
            sum(len(self._scene_names) * 3 * size**2 for _, size in missing),
            _CACHE_DESCRIPTION,
        )
        with create_progress_bar("Decoding" if progress and missing else None, len(missing)) as bar:
            for key, layer in layers.items():
                uncached = self._uncached_layers[key]
                if layer is None:
                    save_layer(paths[key], uncached, len(self._scene_names))
                    bar.update()
                self._cached_layers[key] = layer or load_layer(paths[key]) or uncached

    def _get_cache_directory(self) -> Path:
        transform = self._scenes.first_picture.transform
        suffix = f"-{transform.name}" if transform else ""
        name = self._scenes.compute_fingerprint() + suffix
        return storage.get_cache_directory() / "decoded" / name

    def _read_image(self, scene: int, light: Any) -> Pixels:
        pixels = self._scenes[self._scene_names[scene]][light].read()
        if self.is_cropped:
            return pixels
        return images.scale_image(pixels, self.size / min(pixels.shape[:2]))

    def _register_layer(self, name: str, layer: Layer) -> Layer:
        key = name, 0 if self.is_cropped else self.size
        self._uncached_layers.setdefault(key, layer)
        return lambda scene: self._cached_layers.get(key, layer)(scene)
