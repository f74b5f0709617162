"""The signature: one line that records everything that affects a score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import SYNTHETIC
from relightbench.utils.hashing import hash_strings

PROTOCOL_VERSION = 1
_RESIZE_FIELD = "resize:bicubic"
_IDENTITY_KEYS = {"relightbench", "protocol", "track", "benchmark", "cases", "data", "truth"}
_IDENTITY_KEYS |= {"items", "masks", "resize"}


@dataclass(frozen=True, kw_only=True)
class Signature:
    """The fields of a signature. `str(signature)` is the line that results store and users cite.

    Attributes:
        truth: A hash of the ground truth pixels or labels, in case order.
        item_count: The number of cases.
        track: The AIM 2020 track, or None for another benchmark.
        benchmark: The benchmark's name, which is written only if `track` is None.
        cases: The benchmark's `protocol`, if it has one.
        is_synthetic: Whether the scenes are rendered.
        masks: A hash of the masks, or "" if whole images are scored.
        metric_fields: The `key:value` settings of the metrics, such as `ssim:gaussian`.
        is_resized: Whether `--resize` changed a prediction.
    """

    truth: str
    item_count: int
    track: int | None = None
    benchmark: str = ""
    cases: str = ""
    is_synthetic: bool = False
    masks: str = ""
    metric_fields: tuple[str, ...] = ()
    is_resized: bool = False
    protocol_version: int = PROTOCOL_VERSION

    def __str__(self) -> str:
        fields = [
            "relightbench",
            f"protocol:{self.protocol_version}",
            f"track:{self.track}" if self.track else f"benchmark:{self.benchmark}",
            f"cases:{self.cases}" if self.cases else "",
            "data:synthetic" if self.is_synthetic else "",
            f"truth:{self.truth}",
            f"items:{self.item_count}",
            f"masks:{self.masks}" if self.masks else "",
            *self.metric_fields,
            _RESIZE_FIELD if self.is_resized else "",
        ]
        return "|".join(filter(None, fields))

    @classmethod
    def from_truth(cls, benchmark: Benchmark, case_hashes: Sequence[str], mark: str) -> Self:
        """Return the signature of ground truth with `mark` and one pixel hash or label per case."""
        return cls(
            truth=hash_strings(case_hashes)[:12],
            item_count=len(case_hashes),
            track=benchmark.track,
            benchmark="" if benchmark.track else benchmark.name,
            cases=benchmark.protocol,
            is_synthetic=SYNTHETIC in mark,
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the fields of the line `text`. A missing or malformed field is empty or 0."""
        fields = list(filter(None, text.split("|")))
        values = dict(field.partition(":")[::2] for field in fields)
        return cls(
            truth=values.get("truth", ""),
            item_count=_parse_integer(values.get("items")) or 0,
            track=_parse_integer(values.get("track")),
            benchmark=values.get("benchmark", ""),
            cases=values.get("cases", ""),
            is_synthetic=values.get("data") == "synthetic",
            masks=values.get("masks", ""),
            metric_fields=tuple(
                field for field in fields if field.partition(":")[0] not in _IDENTITY_KEYS
            ),
            is_resized=_RESIZE_FIELD in fields,
            protocol_version=_parse_integer(values.get("protocol")) or 0,
        )

    def get_metric_field(self, key: str) -> str | None:
        """Return the value of the first of `metric_fields` with `key`, or None."""
        pairs = (field.partition(":") for field in self.metric_fields)
        return next((value for name, _, value in pairs if name == key), None)

    @property
    def ssim(self) -> str | None:
        """The SSIM variant, if SSIM was computed."""
        return self.get_metric_field("ssim")

    @property
    def lpips_net(self) -> str | None:
        """The LPIPS backbone, if LPIPS was computed."""
        label = self.get_metric_field("lpips")
        return label.partition("-")[0] if label else None

    @property
    def crop_border(self) -> int | None:
        """The pixels cut from each side, if images were scored."""
        return _parse_integer(self.get_metric_field("crop"))


def _parse_integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 20 else None


def get_comparable_signature(text: str) -> str:
    """Return `text` without the field that describes only the submission.

    Results are ranked together if and only if these are equal.
    """
    return text.removesuffix(f"|{_RESIZE_FIELD}")
