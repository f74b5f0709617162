"""The result of scoring one submission, and its stored form."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from relightbench.data.privacy import is_private_name
from relightbench.errors import RelightbenchError, ValidationError
from relightbench.io import storage
from relightbench.io.locks import lock_directory
from relightbench.io.text_tables import format_csv
from relightbench.metrics.registry import (
    DIAGNOSTIC_SPECS,
    METRIC_SPECS,
    UNBOUNDED_METRICS,
    MetricSpec,
)
from relightbench.version import __version__

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
RESULT_FILE = "result.json"
TAG_PREFIX = "tag "  # of the keys of an item that hold its case's tags
UNMATCHED_NOTE = "not scored, as they match no item"
_FALLBACK_RANKING_METRICS = ("mps", "ssim", "lpips", "psnr")
Item = dict[str, Any]  # one case's name, scores and labels


def aggregate_scores(items: Sequence[Item], custom_metrics: Iterable[str] = ()) -> dict[str, float]:
    """Return the scores of a split from the per-item values in the non-empty `items`."""
    keys = [key for key in (*METRIC_SPECS, *custom_metrics) if key in items[0]]
    scores = {key: fmean(item[key] for item in items) for key in keys}
    if "printed_loss" in scores:  # It is the root of a sum of squares, not a mean.
        scores["printed_loss"] = math.hypot(*(item["printed_loss"] for item in items))
    return scores


@dataclass(frozen=True)
class Result:
    """The record of one submission. A rejected one has `problems` and no `scores` or `items`.

    `docs/scoring.md` describes each stored field.
    """

    name: str
    track: int  # the number of its task
    signature: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split: str = ""
    synthetic: bool = False
    private: bool = False
    runtime_seconds: float | None = None
    readme: dict[str, str] = field(default_factory=dict)
    predictions_hash: str = ""
    source_hash: str = ""  # of the submission's path, which is not stored itself
    training: dict[str, Any] = field(default_factory=dict)
    relightbench_version: str = __version__
    benchmark: str = ""
    ranked_by: str = ""
    own_metrics: dict[str, int] = field(default_factory=dict)  # each custom metric's direction
    cost: dict[str, Any] = field(default_factory=dict)  # of a run's model, for one image
    folder: Path | None = field(default=None, compare=False)  # a new run's directory; not stored

    @property
    def metric_specs(self) -> dict[str, MetricSpec]:
        """The specification of each key of `scores`, with the ranking metric first.

        If `ranked_by` was not computed, the first of MPS, SSIM, LPIPS and PSNR takes its place.
        """
        specs = METRIC_SPECS | {
            name: MetricSpec(name, direction, decimals=4, is_mean=not self.is_set_level(name))
            for name, direction in self.own_metrics.items()
        }
        ranking = [
            key for key in (self.ranked_by, *_FALLBACK_RANKING_METRICS) if key in self.scores
        ]
        return {key: specs[key] for key in (*ranking[:1], *specs) if key in self.scores}

    @property
    def finite_psnr(self) -> dict[str, float | None] | None:
        """The mean and count of the finite per-image PSNRs, or None if all are finite."""
        if not math.isinf(self.scores.get("psnr", 0)):
            return None
        values = [item["psnr"] for item in self.items if math.isfinite(item["psnr"])]
        return {"mean": fmean(values) if values else None, "count": len(values)}

    @property
    def diagnostics(self) -> dict[str, dict[str, Any]]:
        """Each computed diagnostic's `mean`, and its count of `not_applicable` items."""
        if not self.items or "shading" not in self.items[0]:
            return {}
        summaries = {}
        for key in DIAGNOSTIC_SPECS:
            values = [item[key] for item in self.items if item[key] is not None]
            summaries[key] = {
                "mean": fmean(values) if values else None,
                "not_applicable": len(self.items) - len(values),
            }
        return summaries

    def is_set_level(self, key: str) -> bool:
        """Return whether the score `key`, like FID, has no per-item values."""
        return bool(self.items) and key not in self.items[0]

    def get_value(self, key: str) -> float | None:
        """Return the score or the diagnostic's mean named `key`, or None if there is none."""
        return self.scores[key] if key in self.scores else self.diagnostics.get(key, {}).get("mean")

    def get_notes(self, aggregates_only: bool = False) -> list[str]:
        """Return `notes`; with `aggregates_only`, each list of file names becomes a count."""
        if not aggregates_only:
            return self.notes
        return [_replace_names_by_count(note, len(self.items)) for note in self.notes]

    def to_dataframe(self) -> "pd.DataFrame":
        """Return `items` with one row per case, indexed by name.

        `attrs` holds `name`, `signature` and `scores`, which include any set-level scores.

        Raises:
            ValidationError: The submission was rejected.
        """
        import pandas as pd

        if self.problems:
            raise ValidationError(f"{self.name} is rejected", self.problems)
        frame = pd.DataFrame(self.items or {"name": []}).set_index("name")
        frame.attrs = {"name": self.name, "signature": self.signature, "scores": dict(self.scores)}
        return frame

    def to_json(self) -> dict[str, Any]:
        """Return the stored form: strict JSON values, in which an infinite PSNR is None."""
        record: dict[str, Any] = {"format": "relightbench-result", "format_version": FORMAT_VERSION}
        record |= asdict(self)
        del record["folder"]
        for values in [record["scores"], *record["items"]]:
            values |= {key: None for key in UNBOUNDED_METRICS if values.get(key) == math.inf}
        if self.problems:
            del record["scores"], record["items"]
        return record | {"finite_psnr": self.finite_psnr, "diagnostics": self.diagnostics}

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Read the `result.json` at `path`, of any format version up to the current one.

        Raises:
            RelightbenchError: The file is not a result, is newer, or is inconsistent.
        """
        return cls._from_json(storage.read_json(Path(path), "result"), Path(path))

    @classmethod
    def load_all(cls, path: Path) -> list[Self]:
        """Read a `result.json`, or the list of records that `evaluate --format json` prints."""
        content = storage.read_json(path, "result")
        records = content if isinstance(content, list) else [content]
        return [cls._from_json(record, path) for record in records]

    @classmethod
    def _from_json(cls, record: Any, path: Path) -> Self:
        record = _migrate_record(storage.validate_record(record, path, "result", FORMAT_VERSION))
        stored_fields = {stored.name for stored in fields(cls)} - {"folder"}
        try:
            result = cls(**{key: value for key, value in record.items() if key in stored_fields})
            for values in [result.scores, *result.items]:
                values |= {key: math.inf for key in UNBOUNDED_METRICS if values.get(key, 0) is None}
            result._validate_fields()
        except (TypeError, KeyError, AttributeError, IndexError, ValueError) as error:
            raise RelightbenchError(f"{path} is damaged ({error}); score it again") from error
        return result

    def _validate_fields(self) -> None:
        texts = (self.name, self.signature, self.benchmark, *self.problems, *self.notes)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a name, signature or problem is not text")
        numbers = [self.track, self.runtime_seconds, self.training.get("parameters")]
        numbers += [self.cost.get(key) for key in ("parameters", "flops", "peak_bytes", "seconds")]
        numbers += self.scores.values()
        numbers += [summary["mean"] for summary in self.diagnostics.values()]
        if not all(isinstance(value, int | float | None) for value in numbers):
            raise TypeError("a track, score, run time or parameter count is not a number")
        if self.problems:
            return
        for key, value in aggregate_scores(self.items, self.own_metrics).items():
            if not math.isclose(value, self.scores[key], abs_tol=1e-9):
                raise ValueError(f"its {key} does not follow from its items")

    def write(self, directory: Path) -> None:
        """Write `result.json` and the per-image `items.csv` into `directory`, replacing both."""
        storage.remove_stale_temporary_files(directory)
        # The record is written first, because a rerun recognises its directory by it.
        storage.write_json(directory / RESULT_FILE, self.to_json())
        if self.items:
            storage.write_file(directory / "items.csv", format_csv(self.items))

    def save(self, out: storage.PathLike, avoid: Iterable[str] = ()) -> Self:
        """Write this result to `out/<name>/`, and number the name rather than lose another one.

        Args:
            out: The directory of results.
            avoid: Names that must not be chosen as a numbered name.

        Returns:
            This result, under the name that it was saved as.
        """
        reserved_names = set(avoid) - {self.name}
        numbered_names = (f"{self.name}-{number}" for number in itertools.count(2))
        with lock_directory(Path(out), wait=True):
            for name in itertools.chain([self.name], numbered_names):
                directory = Path(out) / re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", name)
                if name not in reserved_names and self._can_replace(directory):
                    break
            renamed = replace(self, name=name)
            renamed.write(directory)
        return renamed

    def _can_replace(self, directory: Path) -> bool:
        """Return whether writing this result to `directory` would lose no score."""
        if storage.is_empty_directory(directory):
            return True
        try:
            stored = Result.load(directory / RESULT_FILE)
        except (RelightbenchError, OSError):
            return False
        if stored.source_hash != self.source_hash or stored.training:
            return False
        return bool(stored.problems) or (
            stored.signature == self.signature
            and stored.predictions_hash == self.predictions_hash
            and stored.scores.keys() <= self.scores.keys()
            and stored.items[0].keys() <= self.items[0].keys()
        )


def _migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a stored record of any format version as the current release would have written it."""
    record = dict(record)
    split = str(record.get("split"))
    # Earlier releases did not mark an organiser's own test truth on every benchmark.
    record["private"] = record.get("private", False) or is_private_name(split)
    if record["format_version"] == 1:  # Its only benchmark was AIM 2020.
        record["benchmark"] = f"aim2020-{record.get('track')}"
        record["private"] = record["private"] or split == "test"
    return record


def _replace_names_by_count(note: str, item_count: int) -> str:
    """Rewrite a note of the form `<finding>: <format_truncated_list of names>`."""
    finding, separator, listing = note.partition(": ")
    if not separator or finding.startswith("readme.txt"):  # That note quotes an example line.
        return note
    names, _, omitted = listing.rpartition(" and ")
    omitted_match = re.fullmatch(r"(\d+) more", omitted)
    if not omitted_match:
        names = listing
    # A file name may contain a comma itself, so count extensions or line numbers.
    count = len(re.findall(r"(?:\.\w+| on line \d+)(?:, |$)", names))
    if not count and finding != UNMATCHED_NOTE:
        return finding  # The detail is not a list of files, but may still concern single cases.
    count = count or len(names.split(", "))
    count += int(omitted_match[1]) if omitted_match else 0
    if finding == UNMATCHED_NOTE:
        noun = "row" if " on line " in names else "file"
        subject = f"1 extra {noun} was" if count == 1 else f"{count} extra {noun}s were"
        return f"{subject} not scored"
    if count <= item_count:
        return f"{finding}: {count} of {item_count} images"
    return f"{finding}: {count} image{'s' if count > 1 else ''}"
