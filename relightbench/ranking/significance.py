"""Applies the intervals and tests of `uncertainty` to entries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relightbench.metrics.registry import MetricSpec
from relightbench.ranking import uncertainty
from relightbench.ranking.types import Entry
from relightbench.ranking.uncertainty import FloatArray, Interval, SeedVariance


@dataclass(frozen=True)
class Difference:
    """A paired difference, first minus second.

    `interval` and `p_value` are None for a single scene, a set-level score or an infinite PSNR.
    """

    mean: float
    interval: Interval | None
    p_value: float | None


@dataclass(frozen=True)
class SignificanceTester:
    """Computes intervals and tests for entries that were scored on the same items."""

    scenes: Sequence[str]  # one for each item
    seed: int = 0  # of the resampling
    is_private: bool = False

    def compute_interval(self, entry: Entry, key: str, spec: MetricSpec) -> Interval | None:
        """Return the 95% interval of the score or diagnostic `key`, or None if it has none."""
        values = self._aggregate_by_scene([item.get(key) for item in entry.result.items])
        if values is None or not spec.is_mean:
            return None
        seed_variance = _estimate_seed_variance(entry, key)
        if spec.is_skewed:
            return uncertainty.compute_bounded_interval(
                values, spec.maximum, self.seed, seed_variance
            )
        low, high = uncertainty.compute_interval(values, self.seed, self.is_private, seed_variance)
        return max(low, spec.minimum), min(high, spec.maximum)

    def compute_difference(self, first: Entry, second: Entry, key: str) -> Difference:
        """Return `first` minus `second` in the score or diagnostic `key`."""
        mean = (first.result.get_value(key) or 0) - (second.result.get_value(key) or 0)
        differences = self._aggregate_by_scene(
            [
                None if None in (left.get(key), right.get(key)) else left[key] - right[key]
                for left, right in zip(first.result.items, second.result.items, strict=True)
            ]
        )
        if differences is None:
            return Difference(mean, None, None)
        seed_variance = _estimate_seed_variance(first, key).combine_with(
            _estimate_seed_variance(second, key)
        )
        return Difference(
            mean,
            uncertainty.compute_interval(differences, self.seed, self.is_private, seed_variance),
            uncertainty.compute_p_value(differences, self.seed, seed_variance),
        )

    def compute_rank_ranges(
        self, entries: Sequence[Entry], key: str, direction: int
    ) -> list[tuple[int, int]]:
        """Return each entry's best and worst possible rank by the score `key`."""
        values = np.array([[item[key] for item in entry.result.items] for entry in entries])
        seed_variances = [_estimate_seed_variance(entry, key) for entry in entries]
        # An infinite PSNR gives NaN, for which no test rejects.
        with np.errstate(invalid="ignore"):
            scores = direction * uncertainty.aggregate_by_scene(values, self.scenes)
            return uncertainty.compute_rank_ranges(scores, seed_variances)

    def _aggregate_by_scene(self, values: Sequence[float | None]) -> FloatArray | None:
        """Aggregate the values that are not None; return None if they allow no interval."""
        present = [value for value in values if value is not None]
        scenes = [
            scene for scene, value in zip(self.scenes, values, strict=True) if value is not None
        ]
        # Both scores can be recovered from an interval over two scenes.
        min_scene_count = 3 if self.is_private else 2
        if len(set(scenes)) < min_scene_count or not all(map(math.isfinite, present)):
            return None
        return uncertainty.aggregate_by_scene(present, scenes)


def _estimate_seed_variance(entry: Entry, key: str) -> SeedVariance:
    return SeedVariance.from_seed_means(entry.get_seed_values(key))
