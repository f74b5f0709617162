"""NAFNet, Retinexformer and Uformer against spandrel, and on other benchmarks than VIDIT."""

import pytest
import torch
from spandrel import ModelLoader

import relightbench
from relightbench import RelightbenchError
from tests.baselines.support import InterruptEachStage, create_model, create_tiny_model
from tests.support import create_image, load_image, save_image, train_tiny_model

NAMES = ["nafnet", "retinexformer", "uformer"]


def create_perturbed_model(name, track, overrides=None):
    """Return a tiny model whose zero-initialised layers are no longer zero."""
    torch.manual_seed(0)
    model = create_tiny_model(name, track, overrides).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def write_mixed_size_pairs(directory, roles):
    shapes = {"train": [(90, 120), (70, 45), (24, 80)], "test": [(50, 75)]}
    for split_index, split in enumerate(shapes):
        for index, shape in enumerate(shapes[split]):
            for role_index, role in enumerate(roles):
                pixels = create_image(100 * split_index + 10 * index + role_index, *shape)
                save_image(directory / split / role / f"{split}{index}.png", pixels)
    return relightbench.DataRoot(directory)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
@pytest.mark.parametrize("name", NAMES)
def test_spandrel_loads_the_weights_and_predicts_the_same(name):
    model = create_perturbed_model(name, 1, {"blocks": 2})
    reference = ModelLoader().load_from_state_dict(model.network.state_dict()).eval()
    image = torch.rand(1, 3, 128, 128)
    torch.testing.assert_close(model.relight(image, None), reference.model(image).detach())


@pytest.mark.parametrize("name", NAMES)
def test_prediction_depends_on_the_guide(name):
    model = create_perturbed_model(name, 3)
    source, guide = torch.rand(2, 1, 3, 32, 48)
    prediction = model.relight(source, guide)
    assert prediction.shape == source.shape
    assert (prediction - model.relight(source, guide / 2)).abs().mean() > 1e-3


@pytest.mark.parametrize(("name", "track"), [("nafnet", 3), ("uformer", 1), ("uformer", 3)])
def test_untrained_network_copies_its_source(name, track):
    source, guide = torch.rand(2, 1, 3, 32, 48)
    assert (
        create_tiny_model(name, track).relight(source, guide if track == 3 else None).equal(source)
    )


def test_psnr_loss_follows_psnr_and_is_zero_for_an_exact_prediction():
    model = create_tiny_model("nafnet", 1)
    target = torch.zeros(2, 3, 32, 32)

    def compute_loss(error):
        return model._compute_losses({"source": target + error, "target": target}, {})[
            "psnr"
        ].item()

    assert compute_loss(0) == 0
    assert compute_loss(0.1) == pytest.approx(40 - 20, abs=0.05)
    assert compute_loss(1) == pytest.approx(40 - 0, abs=0.05)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("nafnet", ["input", "gt"]),
        ("retinexformer", ["input", "guide", "gt"]),
        ("uformer", ["input", "guide", "gt"]),
    ],
)
def test_patches_and_ema_resume_exactly_on_mixed_size_pairs(name, roles, tmp_path):
    root = write_mixed_size_pairs(tmp_path / "data", roles)
    options = {"settings": {"patch_size": 32, "ema_decay": 0.9}, "benchmark": "pairs"}
    train_tiny_model(name, root, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(
            name, root, tmp_path / "resumed", callbacks=[InterruptEachStage()], **options
        )
    train_tiny_model(name, root, tmp_path / "resumed", **options)
    expected = (tmp_path / "whole/weights.safetensors").read_bytes()
    assert (tmp_path / "resumed/weights.safetensors").read_bytes() == expected
    assert load_image(tmp_path / "resumed/predictions/test0.png").shape == (50, 75, 3)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("retinexformer", {"width": 10}, "width must be a multiple of 4, got 10"),
        ("retinexformer", {"blocks": 0}, "blocks must be >= 1, got 0"),
        ("uformer", {"window_size": 1}, "window_size must be from 2 to 8, got 1"),
    ],
)
def test_invalid_setting_is_named(name, overrides, message):
    with pytest.raises(RelightbenchError, match=message):
        create_model(name, 1, overrides)
