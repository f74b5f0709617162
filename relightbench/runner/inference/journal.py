"""The append-only record of predicted batches, from which an interrupted `run` resumes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class BatchRecord:
    """What predicting one batch gave, apart from its image files.

    Attributes:
        names: The names of its cases.
        checksum: The CRC-32 of its outputs.
        estimates: For an estimator, the angle and temperature of each case.
        clamped_fraction: The largest fraction of an output that lay far outside its range.
        seconds: Its duration, if it was timed.
        cost: For a timed batch, its size and hardware, and any counts of the model's cost.
    """

    names: list[str]
    checksum: int
    estimates: list[list[float]] | None = None
    clamped_fraction: float = 0.0
    seconds: float | None = None
    cost: dict[str, Any] | None = None


class Journal:
    """Batch records as JSON lines. A line that a kill cut short is ignored.

    Args:
        path: The file, or None to keep nothing.
        needs_verification: Whether the model could have changed unnoticed since the file was
            written, so that one recorded batch must be predicted again and compared.
    """

    def __init__(self, path: Path | None = None, needs_verification: bool = False) -> None:
        self.path = path
        self.needs_verification = needs_verification
        self._records: dict[tuple[str, ...], BatchRecord] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError, TypeError):
                record = BatchRecord(**json.loads(line))
                self._records[tuple(record.names)] = record

    def find_record(self, names: Sequence[str]) -> BatchRecord | None:
        """Return what an earlier process recorded for the batch of the cases `names`."""
        return self._records.get(tuple(names))

    def append_record(self, record: BatchRecord) -> None:
        """Write `record` to the file."""
        if self.path:
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps(asdict(record))}")  # The last line may be incomplete.
