"""`--masks`, set-level scores and `Result.to_dataframe`."""

import json
import shutil

import numpy as np
import pytest
from skimage.metrics import structural_similarity

import relightbench
from relightbench import Result
from relightbench.errors import ValidationError
from relightbench.io import files
from relightbench.scoring.signature import Signature
from tests.support import create_image, load_image, read_directory, run_cli, save_image, write_zip

NAMES = ["Image300", "Image301", "Image302"]


def create_mask(index):
    mask = np.zeros((48, 48), bool)
    mask[8 : 24 + 4 * index, 10:40] = True
    return mask


def write_masks(directory, encode=lambda mask: mask * np.uint8(255)):
    for index, name in enumerate(NAMES):
        save_image(directory / f"{name}.png", encode(create_mask(index)))
    return directory


def evaluate(pair, **options):
    options = {"metrics": "psnr,ssim"} | options
    return relightbench.evaluate(pair.preds, track=1, truth=pair.truth, **options)


def test_masked_scores_equal_numpy_and_scikit_image(pair, tmp_path):
    arguments = ["--track", 1, pair.preds, "--truth", pair.truth, "--metrics", "psnr,ssim"]
    masks = write_masks(tmp_path / "masks")
    output = run_cli("evaluate", *arguments, "--masks", masks, "--format", "json")
    (record,) = json.loads(output.stdout)
    for index, item in enumerate(record["items"]):
        mask = create_mask(index)
        prediction = load_image(pair.preds / f"{item['name']}.png") * mask[..., None] / 255
        truth = load_image(pair.truth / f"{item['name']}.png") * mask[..., None] / 255
        _, ssim_map = structural_similarity(
            prediction,
            truth,
            channel_axis=2,
            data_range=1,
            gaussian_weights=True,
            use_sample_covariance=False,
            full=True,
        )
        assert item["psnr"] == pytest.approx(
            -10 * np.log10(((prediction - truth)[mask] ** 2).mean())
        )
        assert item["ssim"] == pytest.approx(ssim_map[mask].mean(), abs=1e-5)


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask,
        lambda mask: mask.astype(np.uint8),
        lambda mask: mask * np.uint16(65535),
        lambda mask: mask * np.arange(1, 480, 10, dtype=np.uint16),
        lambda mask: mask[..., None] * np.uint8([0, 0, 9]),
        lambda mask: np.dstack([np.full((48, 48, 3), 255, np.uint8), mask * np.uint8(255)]),
    ],
    ids=["1-bit", "0 and 1", "16-bit", "16-bit labels", "blue", "alpha"],
)
def test_mask_encodings_give_the_same_scores_and_signature(pair, tmp_path, encode):
    expected = evaluate(pair, masks=write_masks(tmp_path / "plain"))
    archive = write_zip(tmp_path / "m.zip", read_directory(write_masks(tmp_path / "other", encode)))
    result = evaluate(pair, masks=archive)
    assert (result.scores, result.signature) == (expected.scores, expected.signature)


def test_masks_are_in_the_signature_and_the_cache_key(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    variants = [None, write_masks(tmp_path / "a"), write_masks(tmp_path / "b", np.logical_not)]
    cached = [evaluate(pair, masks=masks, cache=True) for masks in variants]
    assert len({Signature.parse(result.signature).masks for result in cached}) == 3
    assert cached == [evaluate(pair, masks=masks) for masks in variants]


def test_unusable_masks_are_listed_by_name(pair, tmp_path):
    masks = write_masks(tmp_path / "masks")
    save_image(masks / "Image300.png", np.zeros((48, 48), np.uint8))
    save_image(masks / "Image301.png", np.ones((24, 48), np.uint8))
    save_image(masks / "Image302.png", create_mask(0) * np.uint8(255), format="JPEG")
    with pytest.raises(ValidationError) as raised:
        evaluate(pair, masks=masks)
    empty, wrong_size, lossy = raised.value.problems
    assert empty.startswith("Image300.png has no non-zero pixel")
    assert wrong_size == "Image301.png is 48 x 24, but its truth is scored at 48 x 48"
    assert lossy.startswith("Image302.png has lossy compression")
    (masks / "Image301.png").unlink()
    with pytest.raises(ValidationError, match=r"(?s)masks.*Image301"):
        evaluate(pair, masks=masks)
    with pytest.raises(relightbench.RelightbenchError, match="masks apply to images"):
        relightbench.evaluate(pair.preds, track=2, truth=pair.truth, masks=masks)


class MeanShift:
    higher_is_better = False

    def extract_features(self, image):
        return image.mean(axis=(0, 1))

    def __call__(self, prediction_features, target_features):
        return np.abs(prediction_features.mean(axis=0) - target_features.mean(axis=0)).sum()


@pytest.mark.parametrize("other_metrics", [[], ["psnr"]])
def test_set_level_score_is_stored_without_per_item_values(pair, tmp_path, other_metrics):
    save_image(pair.first, np.full((24, 24, 3), 77, np.uint8))
    result = evaluate(pair, metrics=[*other_metrics, MeanShift()], resize=True)
    predicted, expected = (
        np.mean([load_image(path).mean(axis=(0, 1)) for path in directory.iterdir()], axis=0)
        for directory in (pair.preds, pair.truth)
    )
    assert result.scores["MeanShift"] == pytest.approx(np.abs(predicted - expected).sum())
    assert "MeanShift" not in result.items[0]
    assert not result.metric_specs["MeanShift"].is_mean
    result.save(tmp_path / "out")
    assert Result.load(tmp_path / "out/preds/result.json") == result


def test_infinite_gain_psnr_survives_storage_and_codabench(pair, tmp_path):
    save_image(pair.first, create_image(300))
    result = evaluate(pair, metrics="gain_psnr")
    result.save(tmp_path / "out")
    assert Result.load(tmp_path / "out/preds/result.json").scores == {"gain_psnr": np.inf}
    shutil.copytree(pair.truth, tmp_path / "input/ref")
    shutil.copytree(pair.preds, tmp_path / "input/res")
    run_cli("codabench", tmp_path / "input", tmp_path / "scores", "--metrics", "gain_psnr")
    expected = (100 + result.items[1]["gain_psnr"] + result.items[2]["gain_psnr"]) / 3
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    assert scores == {"gain_psnr": pytest.approx(expected)}


def test_to_dataframe_has_one_row_per_case(pair):
    result = evaluate(pair)
    frame = result.to_dataframe()
    assert list(frame.index) == NAMES
    assert frame[["psnr", "ssim"]].mean().to_dict() == pytest.approx(result.scores)
    assert frame.attrs["signature"] == result.signature
    with pytest.raises(ValidationError, match="missing"):
        Result("team", 1, problems=["missing"]).to_dataframe()
