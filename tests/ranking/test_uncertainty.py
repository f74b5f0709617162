"""Intervals and tests, in seeded simulations whose true means are known."""

import numpy as np
import pytest
from scipy import stats

from relightbench.ranking.uncertainty import (
    SeedVariance,
    aggregate_by_scene,
    compute_bounded_interval,
    compute_holm_rejections,
    compute_interval,
    compute_p_value,
    compute_rank_ranges,
)

TRIAL_COUNT = 1000
ENTRY_COUNT = 10


def sample_skewed_scores(generator, item_count, offsets):
    """Log-normal difficulty that all entries share, times log-normal noise of their own."""
    difficulty = generator.lognormal(-0.18, 0.6, item_count)
    means = 0.2 + 0.05 * offsets
    noise = generator.lognormal(-0.02, 0.2, (len(offsets), item_count))
    return means[:, None] * difficulty * noise, means, range(item_count)


def sample_angle_losses(generator, item_count, offsets):
    """Mostly zero, sometimes one class off, and rarely the opposite direction."""
    losses = np.array([1, 2, 3, 4]) ** 2 / 16
    probabilities = np.array([0.25, 0.06, 0.02, 0.02]) * (1 + 0.2 * offsets[:, None])
    values = [
        generator.choice([0, *losses], item_count, p=[1 - row.sum(), *row]) for row in probabilities
    ]
    return np.array(values), probabilities @ losses, range(item_count)


def sample_clustered_scores(generator, item_count, offsets):
    """Four items a scene, with a scene effect and a scene-by-entry interaction."""
    scenes = np.arange(item_count) // 4
    effects = generator.gamma(4, 0.04, item_count)[scenes]
    effects = effects + generator.normal(0, 0.01, (len(offsets), item_count))[:, scenes]
    values = effects + generator.normal(0, 0.01, effects.shape) + 0.03 * offsets[:, None]
    return values, 0.16 + 0.03 * offsets, scenes


def sample_losses_against_guessing(generator, item_count, offsets):
    values, means, scenes = sample_angle_losses(generator, item_count, offsets)
    values[1] = (abs(generator.integers(-3, 5, item_count)) / 4) ** 2
    return values, means, scenes


def iter_trials(sampler, item_count, offsets):
    """Yield each trial's scene values, with shape (entries, scenes), and the true means."""
    generator = np.random.default_rng(0)
    for _ in range(TRIAL_COUNT):
        values, means, scenes = sampler(generator, item_count, np.array(offsets, float))
        yield aggregate_by_scene(values, list(map(str, scenes))), means


@pytest.fixture(params=[sample_skewed_scores, sample_angle_losses, sample_clustered_scores])
def sampler(request):
    return request.param


@pytest.fixture(params=[20, 45])
def item_count(request):
    return request.param


def test_intervals_cover_the_mean(sampler, item_count, record_property):
    is_covered = []
    for (values,), (mean,) in iter_trials(sampler, item_count, [0]):
        if sampler is sample_angle_losses:
            low, high = compute_bounded_interval(values, 1)
        else:
            low, high = compute_interval(values)
        is_covered.append(low <= mean <= high)
    record_property("fraction", float(np.mean(is_covered)))
    assert np.mean(is_covered) >= 0.92


def test_rank_ranges_cover_all_of_ten_near_ties(sampler, item_count, record_property):
    is_covered = [
        all(
            best <= rank <= worst
            for rank, (best, worst) in enumerate(compute_rank_ranges(-values), 1)
        )
        for values, _ in iter_trials(sampler, item_count, np.arange(ENTRY_COUNT) / 100)
    ]
    record_property("fraction", float(np.mean(is_covered)))
    assert np.mean(is_covered) >= 0.92


def test_false_positive_rate_is_at_most_the_level(sampler, item_count, record_property):
    rejections = [
        (compute_holm_rejections(values).any(), compute_p_value(values[0] - values[1]) < 0.05)
        for values, _ in iter_trials(sampler, item_count, [0] * ENTRY_COUNT)
    ]
    record_property("fraction", np.mean(rejections, axis=0).tolist())
    assert np.mean(rejections, axis=0).max() <= 0.06  # 5% plus the simulation's own error


def test_power_for_clearly_different_methods(sampler, item_count, record_property):
    if sampler is sample_angle_losses:
        sampler = sample_losses_against_guessing
    is_detected = [
        compute_rank_ranges(-values) == [(1, 1), (2, 2)]
        and compute_p_value(values[0] - values[1]) < 0.05
        for values, _ in iter_trials(sampler, item_count, [0, 2])
    ]
    record_property("fraction", float(np.mean(is_detected)))
    assert np.mean(is_detected) >= 0.8


def sample_seeded_entries(generator, seed_deviation, entry_count=5, seed_count=3, scene_count=20):
    """Equal methods with a true mean of 0: shared difficulty, a seed effect, and noise."""
    values = generator.normal(0, 0.05, scene_count)
    values = values + generator.normal(0, 0.015, (entry_count, seed_count, scene_count))
    values += generator.normal(0, seed_deviation, (entry_count, seed_count, 1))
    values += generator.normal(0, 0.005, (entry_count, 1, scene_count))
    variances = [SeedVariance.from_seed_means(seeds.mean(axis=1)) for seeds in values]
    return values.mean(axis=1), variances


# Two seeds that differ by -0.019 and by +0.041 suggest a deviation of 0.03 for each method.
@pytest.mark.parametrize(
    ("seed_deviation", "min_naive_rate", "max_naive_rate"),
    [(0, 0.02, 0.06), (0.01, 0.4, 0.55), (0.03, 0.7, 0.85)],
)
def test_seed_variance_keeps_the_false_positive_rate(
    seed_deviation, min_naive_rate, max_naive_rate, record_property
):
    generator = np.random.default_rng(0)
    outcomes = []
    for _ in range(2 * TRIAL_COUNT):
        means, variances = sample_seeded_entries(generator, seed_deviation)
        low, high = compute_interval(means[0], seed_variance=variances[0])
        differences = means[0] - means[1]
        pair_variance = variances[0].combine_with(variances[1])
        outcomes.append([
            not low <= 0 <= high,
            compute_p_value(differences, seed_variance=pair_variance) < 0.05,
            compute_holm_rejections(means, variances).any(),
            compute_p_value(differences) < 0.05,
        ])  # fmt: skip
    rates = np.mean(outcomes, axis=0).tolist()
    record_property("fraction", rates)
    miss_rate, pair_rate, family_rate, naive_rate = rates
    assert miss_rate <= 0.08
    assert pair_rate <= 0.06
    assert family_rate <= 0.06
    assert min_naive_rate <= naive_rate <= max_naive_rate


def test_p_value_without_scene_variance_equals_welchs():
    first = [0.61, 0.66, 0.64]
    second = [0.58, 0.59, 0.55, 0.6]
    variance = SeedVariance.from_seed_means(first).combine_with(
        SeedVariance.from_seed_means(second)
    )
    p_value = compute_p_value(np.full(9, np.mean(first) - np.mean(second)), seed_variance=variance)
    assert p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)


def test_small_samples_match_scipy():
    values = np.array([-2.0, -1, 0, 1])
    expected = stats.ttest_1samp(values, 0)
    assert compute_interval(values) == pytest.approx(expected.confidence_interval())
    assert compute_p_value(values) == pytest.approx(expected.pvalue)


def test_bounded_interval_of_binary_values_is_clopper_pearson():
    values = np.repeat([1.0, 0], [12, 33])
    expected = stats.binomtest(12, 45).proportion_ci()
    assert compute_bounded_interval(values, 1) == pytest.approx(expected, abs=0.01)


def test_repeating_the_items_of_a_scene_leaves_its_value_unchanged():
    values = np.random.default_rng(0).random(6)
    assert aggregate_by_scene(np.tile(values, 5), list("abcdef") * 5) == pytest.approx(values)
