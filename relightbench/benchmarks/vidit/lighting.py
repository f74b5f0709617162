"""VIDIT's lights, as the rest of the package sees them."""

from collections.abc import Sequence
from typing import ClassVar

from relightbench.benchmarks.vidit import estimation, labels
from relightbench.benchmarks.vidit.lights import (
    DIRECTIONS,
    KELVINS,
    LIGHTS,
    LIGHTS_BY_NAME,
    TRACK1_SOURCE,
    TRACK1_TARGET,
    Light,
    compute_light_errors,
    strip_labels,
)
from relightbench.data.cases import Case, Split
from relightbench.data.lighting import EstimatedLighting, Estimates
from relightbench.io.files import File


class ViditLighting(EstimatedLighting):
    """Forty lights that can be classified, mirrored and estimated."""

    lights = LIGHTS
    source = TRACK1_SOURCE
    target = TRACK1_TARGET
    aspects: ClassVar[dict[str, Sequence[str]]] = {
        "direction": DIRECTIONS,
        "temperature": [f"{kelvin} K" for kelvin in KELVINS],
    }
    allows_mirror = True

    def format_light(self, light: Light) -> str:
        return light.name

    def format_exact_light(self, light: Light) -> str:
        return f"{light.angle:.6f} {light.kelvin:.4f}"

    def mirror_light(self, light: Light) -> Light:
        return light.mirrored()

    def classify_light(self, light: Light) -> dict[str, int]:
        return {"direction": light.direction_class, "temperature": light.temperature_class}

    def get_tags(self, name: str) -> dict[str, str]:
        light = LIGHTS_BY_NAME.get(name)
        classes = self.classify_light(light) if light else {}
        return {aspect: self.aspects[aspect][index] for aspect, index in classes.items()}

    def changes_shadows(self, source: Light, target: Light) -> bool:
        return source.direction != target.direction

    def strip_labels(self, text: str) -> str:
        return strip_labels(text)

    def read_labels(self, file: File) -> Split:
        return estimation.read_truth_table(file, file.path)

    def format_labels(self, cases: Sequence[Case], mark: str) -> str:
        """Return track 2's ground truth, which for other tracks holds what reports group by."""

        def get_extra_columns(case: Case) -> dict[str, str]:
            source = case.source_light.name if case.source_light else ""
            return {"scene": case.scene or "", "source_light": source, "origin": mark}

        return labels.format_light_table(
            (case.name, case.light, get_extra_columns(case)) for case in cases if case.light
        )

    def read_truth(self, files: Sequence[File], name: str) -> Split:
        return estimation.read_light_truth(files, name)

    def read_estimates(self, split: Split, files: Sequence[File]) -> Estimates:
        return estimation.read_estimates(split, files)

    def format_estimates(self, rows: Sequence[tuple[str, Sequence[float]]]) -> str:
        return labels.format_light_table(
            (name, Light(angle % 360, kelvin), {}) for name, (angle, kelvin) in rows
        )

    def compute_errors(self, estimate: Light, truth: Light) -> dict[str, float]:
        return compute_light_errors(estimate, truth)


VIDIT_LIGHTING = ViditLighting()
