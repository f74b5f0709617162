"""MS-SSIM, DISTS, FID and KID against their libraries, and set-level plug-ins."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_fidelity
from torch_fidelity import feature_extractor_inceptionv3
from torchmetrics.functional import image as torchmetrics_image
from torchmetrics.functional.image import dists as torchmetrics_dists
from torchvision.models import vgg

import relightbench
from relightbench import RelightbenchError
from relightbench.metrics import functional
from relightbench.metrics.external import inception
from tests.metrics.support import convert_to_tensor, create_mask, create_pair
from tests.support import (
    create_random_lpips_weights,
    load_image,
    run_cli,
    save_image,
    serve_files,
)


def read_images(directory):
    return [load_image(path) for path in sorted(directory.glob("*.png"))]


def test_ms_ssim_equals_torchmetrics(tmp_path):
    prediction, truth = create_pair("textured", 0, 176, 181)
    mask = create_mask(0, 176, 181)

    def compute_reference(*images):
        tensors = (convert_to_tensor(image) / 255 for image in images)
        function = torchmetrics_image.multiscale_structural_similarity_index_measure
        return pytest.approx(function(*tensors, data_range=1.0).item(), abs=1e-5)

    expected = compute_reference(prediction, truth)
    assert functional.ms_ssim(prediction, truth) == expected
    save_image(tmp_path / "predictions/a.png", prediction)
    save_image(tmp_path / "truth/a.png", truth)
    options = {"benchmark": "pairs", "truth": tmp_path / "truth", "metrics": "ms_ssim"}
    assert relightbench.evaluate(tmp_path / "predictions", **options).scores["ms_ssim"] == expected
    masked = (image * mask[..., None] for image in (prediction, truth))
    assert functional.ms_ssim(prediction, truth, mask=mask) == compute_reference(*masked)
    with pytest.raises(RelightbenchError, match="sides of 178 or more"):
        relightbench.evaluate(tmp_path / "predictions", crop_border=1, **options)


def test_dists_equals_torchmetrics(pair, monkeypatch):
    weights = create_random_lpips_weights("vgg")
    options = {"track": 1, "truth": pair.truth, "metrics": "dists", "dists_weights": weights}
    result = relightbench.evaluate(pair.preds, **options)
    predictions, truths = (np.stack(read_images(path)) for path in (pair.preds, pair.truth))
    values = functional.dists(predictions, truths, weights=weights)

    model = torch.nn.Module()
    model.features = vgg.make_layers(vgg.cfgs["D"])
    model.load_state_dict({key: torch.tensor(weights.arrays[key]) for key in model.state_dict()})
    monkeypatch.setattr(torchmetrics_dists, "vgg16", lambda weights: model)
    # The library's own file predates torch 1.6, and current torch reads those only as pickles.
    learned = torch.load(torchmetrics_dists._PATH_WEIGHT_DISTS, weights_only=False)
    monkeypatch.setattr(torch, "load", lambda path: learned)
    tensors = (torch.from_numpy(side).permute(0, 3, 1, 2) / 255 for side in (predictions, truths))
    expected = torchmetrics_dists.deep_image_structure_and_texture_similarity(*tensors).tolist()
    assert min(expected) > 1e-3
    assert [item["dists"] for item in result.items] == pytest.approx(expected, abs=1e-5)
    assert values == pytest.approx(expected, abs=1e-5)
    assert result.signature.endswith("|dists:unofficial-seed0")


def test_dists_rejects_a_file_that_is_not_vgg(pair):
    arguments = ["--truth", pair.truth, "--metrics", "dists", "--dists-weights", pair.first]
    result = run_cli("evaluate", pair.preds, "--track", 1, *arguments, exit_code=1)
    assert "no VGG-16 weights for dists" in result.stderr


@pytest.fixture(scope="module")
def inception_weights(tmp_path_factory):
    """Seeded weights in the layout of torch-fidelity's file, which tests cannot download."""
    extractor_class = feature_extractor_inceptionv3.FeatureExtractorInceptionV3
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.setattr(extractor_class, "load_state_dict", lambda *_: None)
        patch.setattr(torch, "load", lambda *_, **__: {})
        torch.manual_seed(0)
        state = extractor_class("inception", ["2048"], "unused").state_dict()
    for tensor in state.values():
        if tensor.ndim == 4:
            tensor *= 6**0.5  # He's scale, so that the features do not vanish
    path = tmp_path_factory.mktemp("inception") / "seeded.pth"
    torch.save(state, path)
    return path


def test_fid_and_kid_equal_torch_fidelity(pair, inception_weights, monkeypatch):
    # The eigenvalues of the usual layer's 2048 x 2048 covariance take ten seconds.
    monkeypatch.setattr(inception, "FEATURE_LAYER", "192")
    reference = torch_fidelity.calculate_metrics(
        input1=str(pair.preds),
        input2=str(pair.truth),
        fid=True,
        kid=True,
        kid_subset_size=3,
        feature_layer_fid="192",
        feature_layer_kid="192",
        feature_extractor_weights_path=str(inception_weights),
        cuda=False,
        cache=False,
        save_cpu_ram=True,
        verbose=False,
    )
    expected = {
        "fid": pytest.approx(reference["frechet_inception_distance"], rel=1e-4),
        "kid": pytest.approx(reference["kernel_inception_distance_mean"], rel=1e-4),
    }
    options = {"track": 1, "truth": pair.truth, "inception_weights": inception_weights}
    result = relightbench.evaluate(pair.preds, metrics="fid,kid", **options)
    assert result.scores == expected
    assert "fid" not in result.items[0]
    assert "|inception:unofficial-" in result.signature
    predictions = [convert_to_tensor(image)[0] / 255 for image in read_images(pair.preds)]
    keywords = {"weights": inception_weights, "data_range": 1.0}
    assert functional.fid(predictions, read_images(pair.truth), **keywords) == expected["fid"]
    with pytest.raises(RelightbenchError, match="kid needs at least 2 images in each set, got 1"):
        functional.kid(predictions[:1], predictions, **keywords)


def test_inception_weights_are_verified_and_never_executed(tmp_path, monkeypatch):
    class MaliciousPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    assert inception.INCEPTION_URL == feature_extractor_inceptionv3.URL_INCEPTION_V3
    torch.save({"payload": MaliciousPayload()}, path := tmp_path / "other.pth")
    with pytest.raises(RelightbenchError, match="does not hold the tensors"):
        inception.InceptionFeatures(path, "cpu")
    assert not (tmp_path / "executed").exists()
    with serve_files({"weights.pth": path.read_bytes()}) as url:
        monkeypatch.setattr(inception, "INCEPTION_URL", url + "weights.pth")
        with pytest.raises(RelightbenchError, match=r"(?s)wrong SHA-256.*--inception-weights"):
            inception.InceptionFeatures(None, "cpu")


def test_a_missing_package_names_the_install_command(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.image", None)
    arguments = ["--track", 1, "--truth", pair.truth, "--metrics", "ms_ssim"]
    result = run_cli("evaluate", pair.preds, *arguments, exit_code=1)
    assert "pip install torchmetrics torch-fidelity" in result.stderr


def test_a_set_level_plug_in_scores_the_set_and_gets_no_interval(pair):
    def spread_gap(prediction_features, truth_features):
        return abs(prediction_features.std(axis=0) - truth_features.std(axis=0)).sum()

    spread_gap.extract_features = lambda image: image.mean(axis=(0, 1))
    spread_gap.higher_is_better = False
    options = {"track": 1, "truth": pair.truth, "metrics": ["psnr", spread_gap]}
    (table,) = relightbench.leaderboard([pair.preds], **options).tables
    (entry,) = table.entries
    features = (np.mean(read_images(path), axis=(1, 2)) for path in (pair.preds, pair.truth))
    assert entry.result.scores["spread_gap"] == pytest.approx(spread_gap(*features))
    assert "spread_gap" not in entry.result.items[0]
    assert "spread_gap" not in entry.intervals
