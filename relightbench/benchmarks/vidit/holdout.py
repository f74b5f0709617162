"""Draws cases for all three tracks from held-out scenes, and stores them as a manifest.

A temperature is only a colour gain, so one image reveals all five of its scene and direction.
No case therefore shows a scene from a direction that is a ground truth of that scene.
"""

import itertools
import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from relightbench.benchmarks.vidit.lights import (
    DIRECTIONS,
    LIGHTS,
    LIGHTS_BY_NAME,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
)
from relightbench.data.benchmark import ESTIMATE, GUIDED, RELIGHT, TASKS, Task
from relightbench.data.cases import Case, Split
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images, storage

CASES_PER_SCENE = 4  # on tracks 2 and 3
FORMAT_VERSION = 1

SceneView = tuple[str, Light]  # a scene's name and a light


@dataclass(frozen=True)
class CaseSpec:
    """A case without files: the scene and light of its "input", "guide" and "truth"."""

    track: int
    name: str
    views: dict[str, SceneView]

    def create_case(self, scenes: Scenes | None = None) -> Case:
        """Return the case, with its images and depth maps if `scenes` is given."""
        scene, source_light = self.views["input"]
        views = self.views.items()
        pictures = {role: scenes[name][light] for role, (name, light) in views} if scenes else {}
        depths = {role: scenes.depths.get(name) for role, (name, _) in views} if scenes else {}
        return Case(
            self.name,
            truth=pictures.get("truth"),
            input=pictures.get("input"),
            guide=pictures.get("guide"),
            light=self.views.get("truth", self.views["input"])[1],
            source_light=None if TASKS[self.track].estimates_light else source_light,
            scene=scene,
            depth=depths.get("input"),
            guide_depth=depths.get("guide"),
        )


def create_track1_case(scene: str) -> CaseSpec:
    """Return the one case that `scene` has on track 1."""
    views = {"input": (scene, TRACK1_SOURCE), "truth": (scene, TRACK1_TARGET)}
    return CaseSpec(RELIGHT.number, scene, views)


def draw_independent_cases(
    scenes: Sequence[str], seed: int, first_image: int = 0
) -> list[CaseSpec]:
    """Draw cases for a renderer: each case of tracks 2 and 3 gets new scenes of its own.

    Args:
        scenes: The scenes of track 1. The new scenes are named after them, as `Image300-1`.
        seed: Seeds the lights and the order.
        first_image: The number of track 2's first case.
    """
    generator = random.Random(seed)
    estimation_views = []
    guided_views = []
    for scene, index in itertools.product(scenes, range(CASES_PER_SCENE)):
        relit, guide, estimated = (f"{scene}-{3 * index + offset}" for offset in (1, 2, 3))
        target = generator.choice(LIGHTS)
        source = generator.choice([light for light in LIGHTS if light.angle != target.angle])
        guided_views.append(
            {"input": (relit, source), "guide": (guide, target), "truth": (relit, target)}
        )
        estimation_views.append({"input": (estimated, generator.choice(LIGHTS))})
    return [
        *map(create_track1_case, scenes),
        *_name_cases(ESTIMATE, estimation_views, generator, first_image),
        *_name_cases(GUIDED, guided_views, generator),
    ]


def draw_cases(scenes: Sequence[str], seed: int) -> list[CaseSpec]:
    """Draw cases from two or more `scenes`, each of which reserves directions for ground truth."""
    generator = random.Random(seed)
    # Track 1 shows every scene from N, with that label, and hides it from E.
    directions = set(DIRECTIONS) - {TRACK1_SOURCE.direction, TRACK1_TARGET.direction}
    hidden: dict[str, set[str]] = {}
    for index, scene in enumerate(scenes):
        if index == 1:  # It shows what the first scene hides, so that every scene finds a guide.
            hidden[scene] = directions - hidden[scenes[0]]
        else:
            hidden[scene] = set(generator.sample(sorted(directions), len(directions) // 2))
    unused = {
        scene: [light for light in LIGHTS if light.direction in directions - hidden[scene]]
        for scene in scenes
    }

    def draw_view(scene: str, lights: Sequence[Light]) -> SceneView:
        light = generator.choice(lights)
        unused[scene].remove(light)
        return scene, light

    case_scenes = list(scenes) * CASES_PER_SCENE
    estimation_views = [{"input": draw_view(scene, unused[scene])} for scene in case_scenes]
    target_views = []
    for scene in case_scenes:
        candidates: list[Light] = []
        while not candidates:
            guide = generator.choice(scenes)
            candidates = [light for light in unused[guide] if light.direction in hidden[scene]]
        guide_view = draw_view(guide, candidates)
        target_views.append({"guide": guide_view, "truth": (scene, guide_view[1])})
    for scene in scenes:
        unused[scene] += [light for light in LIGHTS if light.angle == TRACK1_SOURCE.angle]
        unused[scene].remove(TRACK1_SOURCE)
    guided_views = [
        {"input": draw_view(scene, unused[scene])} | views
        for scene, views in zip(case_scenes, target_views, strict=True)
    ]
    return [
        *map(create_track1_case, scenes),
        *_name_cases(ESTIMATE, estimation_views, generator),
        *_name_cases(GUIDED, guided_views, generator),
    ]


def _name_cases(
    task: Task, views: list[dict[str, SceneView]], generator: random.Random, first_number: int = 0
) -> list[CaseSpec]:
    generator.shuffle(views)  # A name then reveals neither scene nor light.
    prefix = "Pair" if task.has_guide else "Image"
    width = max(3, len(str(first_number + len(views) - 1)))
    return [
        CaseSpec(task.number, f"{prefix}{number:0{width}d}", case_views)
        for number, case_views in enumerate(views, first_number)
    ]


@dataclass(frozen=True)
class Manifest:
    """A hold-out that lists every case, so that it depends on no random number generator.

    Attributes:
        name: The name of the split.
        seed: The seed with which it was drawn.
        source: A hash of the first held-out image, which tells data sets and sizes apart.
        cases: The cases of all three tracks.
    """

    name: str
    seed: int
    source: str
    cases: tuple[CaseSpec, ...]

    @classmethod
    def draw_from(cls, scenes: Scenes, name: str, scene_count: int, seed: int) -> "Manifest":
        """Return a manifest of `scene_count` randomly chosen `scenes`."""
        if not 2 <= scene_count < len(scenes):
            raise RelightbenchError(
                f"--scenes must be at least 2 and less than the {len(scenes)} training scenes, "
                f"got {scene_count}"
            )
        held_out = set(random.Random(seed).sample(list(scenes), scene_count))
        cases = tuple(draw_cases([scene for scene in scenes if scene in held_out], seed))
        return cls(name, seed, _hash_first_image(cases, scenes), cases)

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        """Read the manifest at `path`, or raise `RelightbenchError` if it is damaged."""
        record = storage.read_record(path, "split", FORMAT_VERSION)
        try:
            cases = tuple(map(_parse_case, record["cases"]))
            keys = {(case.track, case.name.casefold()) for case in cases}
            if len(keys) < len(cases) or {track for track, _ in keys} != set(TASKS):
                raise ValueError("a case is repeated, or a track has none")
            return cls(str(record["name"]), record["seed"], record["source"], cases)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RelightbenchError(f"the manifest {path} is damaged ({error!r})") from error

    @property
    def held_out(self) -> list[str]:
        """The sorted names of the scenes that its cases show."""
        return sorted({scene for case in self.cases for scene, _ in case.views.values()})

    def create_split(self, task: Task, scenes: Scenes, full_size_scenes: Scenes) -> Split:
        """Return the cases of `task` with their images from `scenes`.

        Raises:
            RelightbenchError: If a scene is missing, or `full_size_scenes` are not the images
                from which the manifest was drawn.
        """
        if missing := [scene for scene in self.held_out if scene not in scenes]:
            raise RelightbenchError(
                f"the split {self.name} needs the scenes {format_truncated_list(missing)}"
            )
        if _hash_first_image(self.cases, full_size_scenes) != self.source:
            raise RelightbenchError(
                f"the split {self.name} was drawn from other images than this data root holds "
                "(another render, or the 512 set in place of the full one)"
            )
        cases = (case.create_case(scenes) for case in self.cases if case.track == task.number)
        return Split(self.name, tuple(cases))

    def save(self, path: Path) -> None:
        """Write one case per line to `path`, or raise `RelightbenchError` if that holds another."""
        if path.exists() and not self._is_stored_at(path):
            raise RelightbenchError(f"{path} exists and holds something else; choose another name")
        record = {
            "format": "relightbench-split",
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "seed": self.seed,
            "source": self.source,
            "held_out": self.held_out,
        }
        lines = ",\n".join(json.dumps(_format_case(case)) for case in self.cases)
        storage.write_file(path, f'{json.dumps(record)[:-1]}, "cases": [\n{lines}\n]}}\n')

    def _is_stored_at(self, path: Path) -> bool:
        try:
            return Manifest.load(path) == self
        except RelightbenchError:
            return False


def _format_case(case: CaseSpec) -> dict[str, object]:
    views = {role: f"{scene}_{light.name}" for role, (scene, light) in case.views.items()}
    return {"track": case.track, "name": case.name, **views}


def _parse_case(record: dict[str, str]) -> CaseSpec:
    if not re.fullmatch(r"\w[\w .-]*", record["name"]):  # It becomes a file name on export.
        raise ValueError(f"{record['name']!r} cannot be the name of a case")
    task = TASKS[int(record["track"])]
    views = {}
    for role in (*task.inputs, "truth") if task.makes_images else task.inputs:
        scene, kelvin, direction = record[role].rsplit("_", 2)
        views[role] = scene, LIGHTS_BY_NAME[f"{kelvin}_{direction}"]
    return CaseSpec(task.number, record["name"], views)


def _hash_first_image(cases: Sequence[CaseSpec], scenes: Scenes) -> str:
    scene, light = cases[0].views["input"]
    return images.hash_pixels(scenes[scene][light].read())[:16] if scene in scenes else ""
