"""What a benchmark knows about its lights. The rest of the package treats a light as a key."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from relightbench.data.cases import Case, Split, merge_marks
from relightbench.data.naming import split_words, strip_image_suffix, unify_spellings
from relightbench.errors import RelightbenchError
from relightbench.io.files import File, FileError
from relightbench.io.tables import find_header, read_table_candidates

_MAX_LABEL_BYTES = 2**26
_LABEL_COLUMNS = {
    **dict.fromkeys(["image", "name", "file", "filename", "imagename"], "image"),
    **{column.replace("_", ""): column for column in ("scene", "light", "source_light", "origin")},
}


@dataclass
class Estimates:
    """The lights of a submission, in case order; empty if it has `problems`.

    `extra` labels the rows that match no case.
    """

    lights: list[Any] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)


class Lighting:
    """The lights of paired data: "input" and "truth". A benchmark with named lights subclasses it.

    Attributes:
        lights: All lights in order, or none for paired data.
        source: The light of the inputs in the task with a fixed target.
        target: The light of the ground truth in that task.
        aspects: The class names of each way to classify a light, such as its direction.
        allows_mirror: Whether a horizontally flipped image shows another of `lights`.
    """

    lights: ClassVar[Sequence[Any]] = ()
    source: ClassVar[Any] = "input"
    target: ClassVar[Any] = "truth"
    aspects: ClassVar[Mapping[str, Sequence[str]]] = {}
    allows_mirror: ClassVar[bool] = False

    def format_light(self, light: Any) -> str:
        """Return the name under which results store `light`."""
        return str(light)

    def mirror_light(self, light: Any) -> Any:
        """Return the light of the same image flipped horizontally."""
        return light

    def classify_light(self, light: Any) -> dict[str, int]:
        """Return the class index of `light` in each of the `aspects`."""
        return {}

    def get_tags(self, name: str) -> dict[str, str]:
        """Return the values by which breakdowns group the light that is stored as `name`."""
        return {"light": name}

    def changes_shadows(self, source: Any, target: Any) -> bool:
        """Return whether the shadows differ between two lights."""
        return bool(source != target)

    def strip_labels(self, text: str) -> str:
        """Return `text` without the lights that its file names contain."""
        return text

    def read_labels(self, file: File) -> Split:
        """Return the cases, without images, that a `labels.csv` describes.

        Raises:
            RelightbenchError: If `file` is no table with an `image` column, or only some of
                its rows have a scene.
        """
        try:
            table = find_header(read_table_candidates(file, _MAX_LABEL_BYTES), _parse_label_header)
            if table is None:
                raise FileError("needs a header with image and one of scene, light and origin")
        except FileError as error:
            raise RelightbenchError(f"{file.path} {error}") from error
        scenes = unify_spellings([row.get("scene", "") for _, row in table.rows])
        if any(scenes) and not all(scenes):
            line = table.rows[scenes.index("")][0]
            raise RelightbenchError(
                f"{file.path}, line {line}: the scene is empty; fill it in on every row"
            )
        cases = (
            Case(
                strip_image_suffix(row["image"]) or f"line {line}",
                light=row.get("light") or None,
                source_light=row.get("source_light") or None,
                scene=scene or None,
            )
            for (line, row), scene in zip(table.rows, scenes, strict=True)
        )
        mark = merge_marks(*(row.get("origin", "") for _, row in table.rows))
        return Split(file.path, tuple(cases), mark, label_files=(file,))

    def format_labels(self, cases: Sequence[Case], mark: str) -> str:
        """Return the `labels.csv` of `cases`, with `mark` in its `origin` column."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["image", "scene", "source_light", "light", "origin"])
        writer.writerows(
            [case.name, case.scene, case.source_light, case.light, mark] for case in cases
        )
        return text.getvalue()


def _parse_label_header(cells: list[str]) -> list[str] | None:
    columns = [_LABEL_COLUMNS.get("".join(split_words(cell)), "") for cell in cells]
    return columns if "image" in columns and set(columns) - {"image", ""} else None


class EstimatedLighting(Lighting):
    """Lights that a method can be asked to estimate."""

    def read_truth(self, files: Sequence[File], name: str) -> Split:
        """Return the split called `name` whose labels are in `files`."""
        raise NotImplementedError

    def read_estimates(self, split: Split, files: Sequence[File]) -> Estimates:
        """Return the light that the submission in `files` gives for each case of `split`."""
        raise NotImplementedError

    def format_estimates(self, rows: Sequence[tuple[str, Sequence[float]]]) -> str:
        """Return a submission table, given each case name and the model's outputs for it."""
        raise NotImplementedError

    def compute_errors(self, estimate: Any, truth: Any) -> dict[str, float]:
        """Return the metric values of one case."""
        raise NotImplementedError

    def format_exact_light(self, light: Any) -> str:
        """Return text that differs for any two different lights."""
        raise NotImplementedError


def require_estimated_lighting(lighting: Lighting) -> EstimatedLighting:
    """Return `lighting`, or raise `RelightbenchError` if its lights cannot be estimated."""
    if not isinstance(lighting, EstimatedLighting):
        raise RelightbenchError("this benchmark does not describe lights that can be estimated")
    return lighting
