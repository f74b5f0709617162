"""What every installed method must do, on each of its tracks."""

import math

import pytest
import torch

import relightbench
from relightbench.runner.training_images import TrainingImages
from tests.baselines.support import (
    METHODS,
    METHODS_AND_VARIANTS,
    METHODS_WITHOUT_STAGES,
    InterruptEachStage,
    create_batch,
    create_tiny_model,
    disable_loss_plots,
    get_small_backbones,
)
from tests.support import create_image, load_image, read_directory, save_image, train_tiny_model

every_method = pytest.mark.parametrize(
    ("name", "track", "overrides"), METHODS_AND_VARIANTS, ids=str
)


def check_resume(name, track, settings, rendered, reference, directory):
    """Interrupt and resume each stage, and compare with the uninterrupted `reference` result."""
    stage_steps = reference.training["stage_steps"]
    assert max(stage_steps) > 2
    callback = InterruptEachStage()
    for _ in range(sum(step_count > 1 for step_count in stage_steps)):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(name, rendered, directory, settings, track=track, callbacks=[callback])
    resumed = train_tiny_model(
        name, rendered, directory, settings, track=track, callbacks=[callback]
    )
    assert [step for _, step in callback.steps] == [
        step for step_count in stage_steps for step in range(step_count)
    ]
    expected_files = read_directory(reference.folder)
    actual_files = read_directory(directory)
    assert actual_files["weights.safetensors"] == expected_files["weights.safetensors"]
    assert actual_files["log.csv"] == expected_files["log.csv"]
    assert resumed.items == reference.items


@every_method
def test_train_resume_reload_predict_score(name, track, overrides, rendered, tmp_path, monkeypatch):
    settings = get_small_backbones(name) | overrides
    run_directory = tmp_path / "run"
    result = train_tiny_model(name, rendered, run_directory, settings, track=track)
    assert all(map(math.isfinite, result.scores.values()))
    assert result.training["stand_in_backbones"]
    assert result.synthetic
    if name in METHODS_WITHOUT_STAGES:
        assert result.training["stage_steps"] == []
    else:
        disable_loss_plots(monkeypatch)
        check_resume(name, track, settings, rendered, result, tmp_path / "resumed")

    inputs = rendered.path / f"track{track}" / "validation"
    relightbench.predict(run_directory, [inputs], tmp_path / "upload.zip")
    rescored = relightbench.evaluate(
        tmp_path / "upload.zip", track=track, data=rendered.path, metrics="psnr,ssim"
    )
    assert rescored.scores == result.scores
    assert rescored.runtime_seconds > 0

    photos = [
        save_image(tmp_path / f"odd{height}.png", create_image(0, height, 77)) for height in (3, 45)
    ]
    guide = save_image(tmp_path / "guide.jpg", create_image(1, 50, 31)) if track == 3 else None
    relightbench.predict(run_directory, photos, tmp_path / "odd", guide=guide)
    if track == 2:
        assert "\nodd45," in (tmp_path / "odd/results.csv").read_text()
    else:
        shapes = [load_image(tmp_path / "odd" / photo.name).shape for photo in photos]
        assert shapes == [(3, 77, 3), (45, 77, 3)]


@every_method
def test_black_images_give_finite_gradients_and_predictions(name, track, overrides, rendered):
    model = create_tiny_model(name, track, overrides)
    data = TrainingImages(rendered.scenes(), 32, 64)
    model.fit(data)
    stages = model.stages(data)
    assert bool(stages) == (name not in METHODS_WITHOUT_STAGES)
    for stage in stages:
        batch = {key: torch.zeros_like(value) for key, value in create_batch(stage).items()}
        memo = {}
        for update in stage.updates:
            loss = sum(update.loss(batch, memo).values())
            parameters = list(torch.nn.ModuleList(update.trains).parameters())
            assert loss.isfinite()
            # `grad` raises an error if the loss does not depend on one of the parameters.
            assert all(
                gradient.isfinite().all() for gradient in torch.autograd.grad(loss, parameters)
            )
    image = torch.zeros(1, 3, 32, 32)
    model.eval()
    if track == 2:
        angles, kelvins = model.estimate(image)
        assert 0 <= angles.item() < 360
        assert 2500 <= kelvins.item() <= 6500
    else:
        prediction = model.relight(image, image if track == 3 else None)
        assert prediction.shape == image.shape
        assert prediction.isfinite().all()


@pytest.mark.parametrize(
    ("name", "track"), [("drn", 1), ("nrunet", 1), ("nrunet", 3), ("latent-intrinsics", 3)]
)
def test_methods_with_their_own_samples_follow_patch_size(name, track, rendered):
    model = create_tiny_model(name, track, {"size": 512, "patch_size": 32})
    data = TrainingImages(rendered.scenes(), 32, 64, is_cropped=True)
    model.fit(data)
    shapes = {create_batch(stage)["target"].shape for stage in model.stages(data)}
    assert shapes == {(2, 3, 32, 32)}


@pytest.mark.parametrize(("name", "track"), METHODS)
def test_weights_load_at_another_size(name, track):
    expected = create_tiny_model(name, track).state_dict()
    model = create_tiny_model(name, track, {"size": 64})
    model.load_state_dict(expected)
    assert all(value.equal(expected[key]) for key, value in model.state_dict().items())
