"""Confidence intervals and paired tests whose sampling units are scenes and seeds."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit

FloatArray = NDArray[np.float64]
Interval = tuple[float, float]

SIGNIFICANCE_LEVEL = 0.05
_QUANTILES = [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]
_RESAMPLE_COUNT = 1999
_MIN_BOOTSTRAP_SIZE = 5


class SeedVariance(NamedTuple):
    """The variance that seeds add to a mean. The fields are floats, or arrays for several means."""

    variance: Any = 0.0
    satterthwaite_term: Any = 0.0  # variance ** 2 / degrees of freedom

    @classmethod
    def from_seed_means(cls, seed_means: Sequence[float]) -> "SeedVariance":
        """Estimate it from each seed's mean score; it is 0 for fewer than two finite means."""
        seed_count = len(seed_means)
        if seed_count < 2 or not np.isfinite(seed_means).all():
            return cls()
        variance = float(np.var(seed_means, ddof=1)) / seed_count
        return cls(variance, variance**2 / (seed_count - 1))

    def combine_with(self, other: "SeedVariance") -> "SeedVariance":
        """Return the seed variance of the difference of two independent means."""
        return SeedVariance(
            self.variance + other.variance, self.satterthwaite_term + other.satterthwaite_term
        )


NO_SEED_VARIANCE = SeedVariance()


def aggregate_by_scene(values: ArrayLike, scenes: Sequence[str]) -> FloatArray:
    """Reduce item values to one value per scene.

    Args:
        values: Shape (..., items).
        scenes: The scene of each item.

    Returns:
        Shape (..., scenes). Its mean is the mean of the items, and its standard error is the
        cluster-robust one, also where scenes have unequal numbers of items.
    """
    items = np.asarray(values, float)
    mean = items.mean(axis=-1, keepdims=True)
    _, scene_indices = np.unique(scenes, return_inverse=True)
    sums = np.zeros((scene_indices.max() + 1, *items.shape[:-1]))
    np.add.at(sums, scene_indices, (items - mean).T)
    scene_values: FloatArray = mean + sums.T * len(sums) / len(scenes)
    return scene_values


def compute_interval(
    values: FloatArray,
    seed: int = 0,
    is_private: bool = False,
    seed_variance: SeedVariance = NO_SEED_VARIANCE,
) -> Interval:
    """Compute the union of Student's and the bootstrap-t 95% interval of a mean.

    Args:
        values: Shape (scenes,), with at least two finite values.
        seed: The seed of the resampling.
        is_private: Whether to keep the limits from being a single scene's value.
        seed_variance: What training or inference seeds add.

    Returns:
        The lower and upper limit.
    """
    mean = values.mean()
    standard_error = _compute_standard_error(values)
    limits = list(mean + standard_error * stdtrit(len(values) - 1, _QUANTILES))
    if len(values) >= _MIN_BOOTSTRAP_SIZE:
        statistics = _bootstrap_t_statistics(values, seed)
        bootstrap_limits = mean - standard_error * np.quantile(statistics, _QUANTILES)
        # A resample of equal values has zero variance, which would put a limit at infinity.
        bounds = 2 * np.array(limits) - mean if is_private else (values.min(), values.max())
        limits += list(np.clip(bootstrap_limits, *bounds))
    if seed_variance.variance:
        limits += _compute_welch_limits(values, seed_variance)
    return float(min(limits)), float(max(limits))


def compute_bounded_interval(
    values: FloatArray,
    maximum: float,
    seed: int = 0,
    seed_variance: SeedVariance = NO_SEED_VARIANCE,
) -> Interval:
    """Compute Gaffke's 95% interval of a mean, which allows for an outlier not yet observed.

    For values of 0 and 1 it is the Clopper-Pearson interval.

    Args:
        values: Shape (scenes,), from 0 to `maximum`.
        maximum: The largest possible value.
        seed: The seed of the resampling.
        seed_variance: What training or inference seeds add.

    Returns:
        The lower and upper limit.
    """
    weights = _draw_dirichlet_weights(len(values) + 1, seed)
    observed = weights[:, 1:] @ values
    unobserved = weights[:, 0] * max(maximum, values.max())
    limits = [
        float(np.quantile(observed, _QUANTILES[0])),
        float(np.quantile(observed + unobserved, _QUANTILES[1])),
    ]
    if seed_variance.variance:
        limits += _compute_welch_limits(values, seed_variance)
    return max(0, float(min(limits))), float(max(limits))


def compute_p_value(
    differences: FloatArray, seed: int = 0, seed_variance: SeedVariance = NO_SEED_VARIANCE
) -> float:
    """Test for a mean difference of zero.

    Args:
        differences: Shape (scenes,).
        seed: The seed of the resampling.
        seed_variance: What the seeds of both entries add.

    Returns:
        The largest two-sided p-value of the tests behind `compute_interval`.
    """
    p_value = float(max(_run_t_test(differences), _run_t_test(differences, seed_variance)))
    standard_error = _compute_standard_error(differences)
    has_one_sign = not differences.min() <= 0 <= differences.max()
    if len(differences) < _MIN_BOOTSTRAP_SIZE or has_one_sign or standard_error == 0:
        return p_value
    statistics = _bootstrap_t_statistics(differences, seed)
    fraction_below = (statistics <= differences.mean() / standard_error).mean()
    return max(p_value, float(2 * min(fraction_below, 1 - fraction_below)))


def compute_holm_rejections(
    scores: FloatArray, seed_variances: Sequence[SeedVariance] = ()
) -> NDArray[np.bool_]:
    """Run paired t-tests between all entries, with Holm's correction.

    Args:
        scores: Shape (entries, scenes); higher is better.
        seed_variances: One for each entry, or empty.

    Returns:
        Shape (entries, entries); [i, j] is True if entry i is significantly worse than entry j.
    """
    entry_count, scene_count = scores.shape
    is_different = np.zeros((entry_count, entry_count), bool)
    if entry_count < 2 or scene_count < 2:
        return is_different
    variances = np.array(seed_variances or [NO_SEED_VARIANCE] * entry_count)
    p_values = np.concatenate(
        [
            _run_t_test(
                scores[index + 1 :] - scores[index],
                SeedVariance(*(variances[index + 1 :] + variances[index]).T),
            )
            for index in range(entry_count - 1)
        ]
    )
    order = np.argsort(p_values, kind="stable")
    is_below_threshold = p_values[order] <= SIGNIFICANCE_LEVEL / np.arange(len(order), 0, -1)
    rejected_pairs = order[np.logical_and.accumulate(is_below_threshold)]
    first, second = (indices[rejected_pairs] for indices in np.triu_indices(entry_count, 1))
    is_different[first, second] = is_different[second, first] = True
    means = scores.mean(axis=1)
    is_worse: NDArray[np.bool_] = is_different & (means[:, None] < means)
    return is_worse


def compute_rank_ranges(
    scores: FloatArray, seed_variances: Sequence[SeedVariance] = ()
) -> list[tuple[int, int]]:
    """Return each entry's best and worst rank that `compute_holm_rejections` cannot rule out."""
    is_worse = compute_holm_rejections(scores, seed_variances)
    best_ranks = 1 + is_worse.sum(axis=1)
    worst_ranks = len(scores) - is_worse.sum(axis=0)
    return list(zip(best_ranks.tolist(), worst_ranks.tolist(), strict=True))


def _compute_standard_error(values: FloatArray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5)


def _compute_welch_parameters(values: FloatArray, seed_variance: SeedVariance) -> tuple[Any, Any]:
    """Return the standard error and Satterthwaite's degrees of freedom, along the last axis."""
    scene_count = values.shape[-1]
    scene_variance = np.maximum(values.var(axis=-1, ddof=1) / scene_count, 1e-24)
    variance = scene_variance + seed_variance.variance
    denominator = scene_variance**2 / (scene_count - 1) + seed_variance.satterthwaite_term
    return np.sqrt(variance), variance**2 / denominator


def _compute_welch_limits(values: FloatArray, seed_variance: SeedVariance) -> list[float]:
    standard_error, degrees_of_freedom = _compute_welch_parameters(values, seed_variance)
    return list(values.mean() + standard_error * stdtrit(degrees_of_freedom, _QUANTILES))


def _run_t_test(
    differences: FloatArray, seed_variance: SeedVariance = NO_SEED_VARIANCE
) -> FloatArray:
    """Return two-sided p-values along the last axis."""
    standard_error, degrees_of_freedom = _compute_welch_parameters(differences, seed_variance)
    statistic = abs(differences.mean(axis=-1)) / standard_error
    return np.asarray(2 * stdtr(degrees_of_freedom, -statistic))


@lru_cache(maxsize=4)
def _draw_bootstrap_weights(count: int, seed: int) -> FloatArray:
    generator = np.random.default_rng(seed)
    return generator.multinomial(count, np.full(count, 1 / count), _RESAMPLE_COUNT) / count


@lru_cache(maxsize=4)
def _draw_dirichlet_weights(count: int, seed: int) -> FloatArray:
    return np.random.default_rng(seed).dirichlet(np.ones(count), _RESAMPLE_COUNT)


def _bootstrap_t_statistics(values: FloatArray, seed: int) -> FloatArray:
    centred = values - values.mean()
    weights = _draw_bootstrap_weights(len(values), seed)
    means = weights @ centred
    variances = np.maximum(weights @ centred**2 - means**2, 1e-30)
    statistics: FloatArray = means / np.sqrt(variances / (len(values) - 1))
    return statistics
