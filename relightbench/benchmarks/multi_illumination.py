"""Multi-Illumination (Murmann et al., 2019), under the protocol of Latent Intrinsics (2024)."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from relightbench.data.benchmark import GUIDED, Benchmark
from relightbench.data.cases import Case, ImageTransform, Picture, Split
from relightbench.data.lighting import Lighting
from relightbench.data.matching import sort_naturally
from relightbench.data.root import BenchmarkData, IncompleteTruthError, SceneGrid
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images, storage
from relightbench.io.files import list_files
from relightbench.utils.hashing import hash_bytes

URL = "https://data.csail.mit.edu/multilum/multi_illumination_{}_mip2_jpg.zip"
SIDE = 256
DRAWS = 12  # cases for each test image
LIGHTS = range(25)
_TEST_ROOMS = {
    "dining": (1, 2),
    "kitchen": (2, 4, 5, 6, 7, 8, 9, 12, 14, 17, 18),
    "living": (2, 4),
    "lobby": (1, 2, 3, 4, 6, *range(11, 21)),
}
TEST_SCENES = [
    f"everett_{room}{number}" for room, numbers in _TEST_ROOMS.items() for number in numbers
]
ROOMS_FILE = "rooms.json"  # marks a directory that `data render --family rooms` wrote
_PUBLISHED_MIP = 2
_FAULTY_IMAGE = "kingston_bigbathroom2", 3  # Users report that this file is damaged.
_TRAINING_SCENE_COUNT = 984  # of 985, without the scene of that file

CaseDraw = tuple[str, str, int, int, str]  # name, scene, source light, target light, guide scene


class _FlashLighting(Lighting):
    lights = LIGHTS


def _crop_center(decoded: images.DecodedImage) -> images.Pixels:
    """Apply torchvision's `Resize(256)` and `CenterCrop(256)` as they act on a Pillow image."""
    size = images.get_image_size(decoded.pixels)
    width, height = (SIDE * side // min(size) for side in size)
    resized = Image.fromarray(decoded.pixels).resize((width, height), Image.Resampling.BILINEAR)
    left, top = (round((side - SIDE) / 2) for side in (width, height))
    return np.array(resized.crop((left, top, left + SIDE, top + SIDE)))


_CENTER_CROP = ImageTransform("centre", _crop_center)


def find_scenes(directory: Path, transform: ImageTransform) -> Scenes:
    """Return the complete scenes at any depth, each at the mip level nearest the published one."""
    record_path = directory / ROOMS_FILE
    if record_path.exists() and not storage.read_json(record_path, "render").get("finished"):
        raise RelightbenchError(f"the render in {directory} is unfinished; run its command again")
    levels: dict[str, dict[int, dict[int, Picture]]] = defaultdict(lambda: defaultdict(dict))
    for file in list_files(directory):
        if match := re.fullmatch(r"dir_(\d+)_mip(\d)\.jpg", file.name.lower()):
            scene = (file.directory_names or [directory.resolve().name])[-1]
            light, mip = map(int, match.groups())
            if (scene, light) != _FAULTY_IMAGE:
                levels[scene][mip][light] = Picture(file, transform)
    pictures = {}
    for scene in sort_naturally(levels):
        mip = min(levels[scene], key=lambda level: abs(level - _PUBLISHED_MIP))
        pictures[scene] = dict(sorted(levels[scene][mip].items()))
    return Scenes(pictures, _FlashLighting()).select_complete(LIGHTS)


def find_training_scenes(directory: Path, transform: ImageTransform) -> Scenes:
    """Return the scenes in `directory` that are not test scenes."""
    scenes = find_scenes(directory, transform)
    return scenes.exclude_scenes([name for name in scenes if name.startswith("everett")])


def find_test_scenes(directory: Path, split: str, transform: ImageTransform) -> Scenes:
    """Return the test scenes in their official order.

    Raises:
        RelightbenchError: If `split` is "train".
        IncompleteTruthError: If `directory` lacks a test scene.
    """
    if split == "train":
        raise RelightbenchError("the training scenes of Multi-Illumination have no fixed cases")
    scenes = find_scenes(directory, transform)
    if missing := [name for name in TEST_SCENES if name not in scenes]:
        raise IncompleteTruthError(
            f"{directory} has {len(TEST_SCENES) - len(missing)} of the {len(TEST_SCENES)} test "
            f"scenes, and lacks {format_truncated_list(missing, 3)}; run\n"
            "  relightbench data download --benchmark multi-illumination --split test"
        )
    return replace(scenes, pictures={name: scenes[name] for name in TEST_SCENES})


def create_case(scenes: Scenes, draw: CaseDraw) -> Case:
    """Return the case of `draw` with its images from `scenes`."""
    name, scene, source, target, guide = draw
    return Case(
        name,
        truth=scenes[scene][target],
        input=scenes[scene][source],
        guide=scenes[guide][target],
        light=target,
        source_light=source,
        scene=scene,
    )


def select_guide_scene(scene: str, number: int) -> str:
    """Return the test scene other than `scene` that `number` selects."""
    others = [other for other in TEST_SCENES if other != scene]
    return others[number % len(others)]


def iter_case_draws() -> Iterator[CaseDraw]:
    """Yield all 9,000 cases. Each is drawn by a hash of its name, and so never changes."""
    for scene, source, draw in itertools.product(TEST_SCENES, LIGHTS, range(DRAWS)):
        name = f"{scene}_{source:02d}_{draw:02d}"
        number, light = divmod(int(hash_bytes(name.encode()), 16), len(LIGHTS) - 1)
        yield name, scene, source, light + (light >= source), select_guide_scene(scene, number)


def _list_cases(directory: Path, split: str) -> list[Case]:
    scenes = find_test_scenes(directory, split, replace(_CENTER_CROP, is_memoized=True))
    return [create_case(scenes, draw) for draw in iter_case_draws()]


class MultiIlluminationData(BenchmarkData):
    """The scenes, which all protocols share. A protocol overrides `iter_draws`."""

    def iter_draws(self) -> Iterator[CaseDraw]:
        """Yield the test cases of the protocol."""
        return iter_case_draws()

    @property
    def dataset_name(self) -> str:
        return "multi-illumination"

    def get_expected_split(self, name: str | None, stems: Sequence[str]) -> Split:
        return Split("the test split", tuple(Case(draw[0]) for draw in self.iter_draws()))

    def count_full_training_scenes(self) -> int | None:
        return None if (self.path / ROOMS_FILE).exists() else _TRAINING_SCENE_COUNT

    def get_scene_grid(self, scene: str) -> SceneGrid:
        scenes = find_scenes(self.path, _CENTER_CROP)
        if scene not in scenes:
            return super().get_scene_grid(scene)
        rows = [
            (f"{first} to {first + 4}", [scenes[scene][first + offset] for offset in range(5)])
            for first in LIGHTS[::5]
        ]
        return SceneGrid(scene, [""] * 5, rows)

    def get_repair_command(self, split: str) -> str:
        if (self.path / ROOMS_FILE).exists():
            return f"the `data render` command that wrote {self.path}, after deleting damaged files"
        return super().get_repair_command(split)

    def download_split(self, split: str, verify: bool = False) -> Iterator[str]:
        self._require_real_data()
        return super().download_split(split, verify)

    def import_source(self, source: Path) -> Iterator[str]:
        self._require_real_data()
        return super().import_source(source)

    def _require_real_data(self) -> None:
        if (self.path / ROOMS_FILE).exists():
            raise RelightbenchError(
                f"{self.path} holds synthetic scenes; keep Multi-Illumination elsewhere"
            )

    def _read_truth(self, truth: Path, name: str, stack: ExitStack) -> Split:
        split = super()._read_truth(truth, name, stack)
        scenes = {case_name: scene for case_name, scene, *_ in self.iter_draws()}
        cases = (replace(case, scene=case.scene or scenes.get(case.name)) for case in split.cases)
        return replace(split, cases=tuple(cases))


MULTI_ILLUMINATION = Benchmark(
    "multi-illumination",
    GUIDED,
    _list_cases,
    archives={split: [URL.format(split)] for split in ("test", "train")},
    metrics=(
        "signed_rmse",
        "signed_ssim",
        "corrected_rmse",
        "corrected_ssim",
        "psnr",
        "ssim",
        "lpips",
    ),
    ranked_by="signed_rmse",
    size=(SIDE, SIDE),
    protocol="latent-intrinsics-1",
    title="Multi-Illumination",
    licence="CC BY 4.0, as others report",
    citation="Murmann et al., A Dataset of Multi-Illumination Images in the Wild, 2019",
    published=Path(__file__).with_name("published.csv"),
    scenes=partial(find_training_scenes, transform=_CENTER_CROP),
    lighting=_FlashLighting(),
    data_class=MultiIlluminationData,
)
