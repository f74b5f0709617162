"""`MetricCollection` on each backend, with and without masks."""

import functools

import numpy as np
import pytest
import torch

from relightbench import RelightbenchError
from relightbench.metrics.registry import IMAGE_METRICS
from relightbench.scoring import backends, metric_collection
from relightbench.scoring.metric_collection import MetricCollection
from relightbench.scoring.options import ScoringOptions
from tests.metrics.support import ACCELERATORS, compute_reference_scores, create_mask, create_pair
from tests.support import create_random_lpips_weights

NAMES = [name for name in IMAGE_METRICS if name not in ("ms_ssim", "dists")]
SIZE = (61, 75)


def create_collection(**keywords):
    defaults = {"track": 1, "metrics": NAMES, "lpips_weights": create_random_lpips_weights("alex")}
    return MetricCollection(ScoringOptions.from_keywords(defaults | keywords))


@functools.cache
def compute_cropped_reference(seed, is_masked):
    arrays = [*create_pair("tinted", seed, *SIZE)]
    if is_masked:
        arrays.append(create_mask(seed, *SIZE))
    cropped = (array[2:-2, 2:-2] for array in arrays)
    return compute_reference_scores(create_random_lpips_weights("alex"), *cropped)


@pytest.mark.parametrize("masking", ["none", "all", "some"])
@pytest.mark.parametrize("device", ["cpu", "cpu:0", *ACCELERATORS])
def test_every_backend_equals_the_references(device, masking, monkeypatch):
    # The name `cpu:0` runs the accelerator's code on a CPU.
    monkeypatch.setattr(backends, "select_scoring_device", lambda *_: device)
    if device in ("cpu:0", "cuda"):
        for name in ("compute_ssim", "compute_delta_e", "compute_signed_scores"):
            monkeypatch.setattr(metric_collection, name, lambda *_, **__: pytest.fail("ran on CPU"))
    truths = [create_pair("tinted", seed, *SIZE)[1] for seed in range(2)]
    masks = [create_mask(seed, *SIZE) for seed in range(2)]
    masks = {"none": [None, None], "all": masks, "some": [None, masks[1]]}[masking]
    batch = create_collection(crop_border=2).prepare_targets(truths, masks)
    for seeds in ([1, 0, 1], [0]):
        predictions = [create_pair("tinted", seed, *SIZE)[0] for seed in seeds]
        scores = batch.score(predictions, seeds)
        for seed, values in zip(seeds, scores, strict=True):
            expected = compute_cropped_reference(seed, is_masked=masks[seed] is not None)
            assert values == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_values_are_bit_identical_in_any_batch(device):
    collection = create_collection(device=device)
    pairs = [create_pair("textured", seed, *SIZE) for seed in range(5)]
    predictions, truths = map(list, zip(*pairs, strict=True))
    together = collection.prepare_targets(truths).score(predictions, list(range(5)))
    separate = [
        collection.prepare_targets([truth]).score([prediction], [0])[0]
        for prediction, truth in pairs
    ]
    assert separate == together


def test_a_mask_that_the_crop_empties_is_rejected():
    mask = np.ones(SIZE, bool)
    mask[3:-3, 3:-3] = False
    create_collection(crop_border=2).validate_mask(mask)
    with pytest.raises(RelightbenchError, match="no non-zero pixel inside crop_border=3"):
        create_collection(crop_border=3).validate_mask(mask)


@pytest.mark.parametrize(
    ("names", "network", "megapixels", "expected"),
    [
        (["psnr", "ssim", "lpips"], "alex", 90, "cpu"),
        (["psnr", "ssim", "lpips"], "alex", 20_000, "cuda"),
        (["lpips"], "vgg", 200, "cuda"),
        (["dists"], "alex", 20, "cuda"),
        (["psnr"], "alex", 20_000, "cpu"),
    ],
)
def test_auto_selects_cuda_only_for_long_jobs(names, network, megapixels, expected, monkeypatch):
    monkeypatch.setattr(backends, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(backends.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert backends.select_scoring_device("auto", names, network, megapixels) == expected
