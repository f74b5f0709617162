"""Which files a render consists of, and which scene and light each one shows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relightbench.benchmarks import multi_illumination
from relightbench.benchmarks.vidit.holdout import (
    CASES_PER_SCENE,
    CaseSpec,
    create_track1_case,
    draw_independent_cases,
)
from relightbench.benchmarks.vidit.layout import FULL_SET, TRAINING_DEPTH, Part
from relightbench.benchmarks.vidit.lighting import VIDIT_LIGHTING
from relightbench.benchmarks.vidit.lights import LIGHTS
from relightbench.data.benchmark import TASKS, get_task
from relightbench.data.cases import PRIVATE, SYNTHETIC
from relightbench.data.truth import LABELS_FILE
from relightbench.synthetic.workers import RenderTask

_DEPTH_VIEW = (None, "")
# In the order of the lights in `rooms.transport`.
_ROOM_LIGHTS = [
    *(f"dir_{light}" for light in multi_illumination.LIGHTS),
    "window_0",
    "window_1",
    "lamp",
]


@dataclass
class RenderPlan:
    """The files of a render.

    Attributes:
        module: The module whose `render_files(entropy, size, views)` renders a scene.
        views: For the entropy of each scene, the view that each relative path shows.
        tables: The content of each text file.
    """

    module: str
    views: dict[tuple[int, ...], dict[str, Any]] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)

    def list_paths(self) -> set[str]:
        return {path for views in self.views.values() for path in views} | set(self.tables)

    def create_tasks(self, size: int, is_selected: Callable[[str], bool]) -> list[RenderTask]:
        """Return a task for each scene that has paths for which `is_selected` is true."""
        tasks = []
        for entropy, views in self.views.items():
            if paths := list(filter(is_selected, views)):
                arguments = (entropy, size, [views[path] for path in paths])
                tasks.append(RenderTask(f"{self.module}:render_files", arguments, paths))
        return tasks


def create_outdoor_plan(
    scene_count: int, validation_count: int, seed: int, secret: int | None
) -> RenderPlan:
    """List the files of outdoor scenes in the layout of VIDIT.

    Args:
        scene_count: The number of training and validation scenes.
        validation_count: The number of validation scenes, and of test scenes.
        seed: The seed of the training and validation scenes.
        secret: The seed of the test split, or None for no test split.
    """
    plan = RenderPlan("relightbench.synthetic.renderer")
    names = [f"Image{number:03d}" for number in range(scene_count + validation_count)]
    training = names[: scene_count - validation_count]
    for scene in training:
        views = _get_views(plan, scene, seed)
        views[f"{TRAINING_DEPTH.directory}/{scene}.npy"] = _DEPTH_VIEW
        for light in LIGHTS:
            views[f"{FULL_SET.directory}/{scene}_{light.name}.png"] = (light, SYNTHETIC)
    _add_cases(plan, list(map(create_track1_case, training)), "train", seed)
    validation = names[len(training) : scene_count]
    _add_cases(plan, draw_independent_cases(validation, seed), "validation", seed)
    if secret is not None:
        first_number = CASES_PER_SCENE * validation_count
        cases = draw_independent_cases(names[scene_count:], secret, first_number)
        _add_cases(plan, cases, "test", secret)
    return plan


def create_room_plan(scene_count: int, seed: int) -> RenderPlan:
    """List the files of 30 test rooms and `scene_count` training rooms from `seed`.

    The layout and the names of the test scenes are those of Multi-Illumination.
    """
    plan = RenderPlan("relightbench.synthetic.rooms.renderer")
    scenes = [f"test/{name}" for name in multi_illumination.TEST_SCENES]
    scenes += [f"train/room{number:04d}" for number in range(scene_count)]
    for number, scene in enumerate(scenes):
        plan.views[seed, number] = {
            f"{scene}/{name}_mip2.jpg": light for light, name in enumerate(_ROOM_LIGHTS)
        }
    return plan


def _get_views(plan: RenderPlan, scene: str, seed: int) -> dict[str, Any]:
    entropy = (seed, *map(int, scene.removeprefix("Image").split("-")))
    return plan.views.setdefault(entropy, {})


def _add_cases(plan: RenderPlan, cases: list[CaseSpec], split: str, seed: int) -> None:
    truth_prefix = "private/" if split == "test" else ""
    truth_mark = f"{SYNTHETIC} {PRIVATE}" if split == "test" else SYNTHETIC
    for case in cases:
        for role, (scene, light) in case.views.items():
            views = _get_views(plan, scene, seed)
            stem = f"{Part(case.track, split, role).directory}/{case.name}"
            if role == "truth":
                views[f"{truth_prefix}{stem}.png"] = (light, truth_mark)
                continue
            views[f"{stem}.png"] = (light, SYNTHETIC)
            if split != "train" and get_task(case.track).makes_images:
                views[f"{stem}.npy"] = _DEPTH_VIEW
    if split != "train":
        for track in TASKS:
            labelled = [case.create_case() for case in cases if case.track == track]
            path = f"{truth_prefix}{Part(track, split, 'truth').directory}/{LABELS_FILE}"
            plan.tables[path] = VIDIT_LIGHTING.format_labels(labelled, truth_mark)
