"""The methods against what their papers and released code specify."""

import copy

import pytest
import torch
from torch import nn

import relightbench
from relightbench.runner.runs.directory import RunDirectory
from relightbench.runner.training.distributed import DeviceConfig
from relightbench.runner.training.trainer import Callback, Trainer
from relightbench_baselines.common.backbones import VggFeatures
from relightbench_baselines.common.gan import Discriminator
from relightbench_baselines.ian import IlluminationAware
from relightbench_baselines.retinex import EnhanceNet
from tests.baselines.support import (
    METHODS,
    METHODS_WITHOUT_STAGES,
    create_batch,
    create_model,
    create_tiny_model,
    get_small_backbones,
)
from tests.support import train_tiny_model


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "track", "overrides", "expected"),
    [
        (
            "drn",
            1,
            {},
            {"": 117_389_481, "scene": 58_527_011, "generator": 58_508_547, "renderer": 353_923},
        ),
        ("bpae", 1, {}, {"": 58_508_547}),
        ("shadadv", 1, {}, {"": 45_620_867}),
        ("pix2pix", 1, {}, {"": 45_620_867}),
        ("pix2pix", 1, {"width": 64}, {"": 182_443_267}),
        ("unet", 1, {}, {"": 31_037_763}),
        ("unet", 1, {"width": 32}, {"": 7_763_107}),
        ("retinex-net", 1, {}, {"": 444_613, "decompose": 207_748, "enhance": 236_865}),
        ("nrunet", 1, {}, {"normaliser": 4_316_259, "first": 9_422_467, "second": 13_344_547}),
        ("nrunet", 3, {}, {"first": 13_344_547}),
        ("dmshn", 1, {}, {"": 5_424_393, "hierarchies.0.encoders.0": 868_288}),
        ("dmshn", 1, {"stacked": True}, {"": 10_848_786}),
        ("nafnet", 1, {}, {"": 17_111_907}),
        ("retinexformer", 1, {}, {"": pytest.approx(1.61e6, abs=0.005e6)}),
        ("uformer", 1, {}, {"": 20_628_317}),
        ("latent-intrinsics", 3, {}, {"": pytest.approx(97.4e6, abs=0.05e6)}),
        ("ian", 1, {}, {"": 2_416_689}),
        ("ian", 1, {"depth": True}, {"": 2_670_897, "geometry": 254_208}),
    ],
)
def test_parameter_counts(name, track, overrides, expected):
    with torch.device("meta"):
        model = create_model(name, track, overrides)
    assert {path: count_parameters(model.get_submodule(path)) for path in expected} == expected


def test_parameter_counts_of_blocks():
    assert count_parameters(IlluminationAware(48)) == 130_098
    assert count_parameters(EnhanceNet(64, out_channels=3)) == 238_019
    with torch.device("meta"):
        assert count_parameters(Discriminator(64)) == 2_767_809
        assert count_parameters(Discriminator(64, only_shadows=True)) == 2_765_761
        assert Discriminator(64)(*torch.zeros(2, 1, 3, 512, 512)).shape == (1, 1, 67, 67)


def test_drn_trains_one_network_in_each_stage(training_images, tmp_path):
    model = create_tiny_model("drn", 1)
    changed_networks = {}

    class RecordChanges(Callback):
        def on_step_start(self, trainer, batch):
            self.previous = copy.deepcopy(model.state_dict())

        def on_step_end(self, trainer):
            changed_networks.setdefault(trainer.stage.name, set()).update(
                key.partition(".")[0]
                for key, value in model.state_dict().items()
                if not value.equal(self.previous[key])
            )

    fabric = DeviceConfig.from_options("cpu").launch_processes()
    stages = model.stages(training_images)
    Trainer(fabric, model, stages, RunDirectory(tmp_path), callbacks=[RecordChanges()]).train()
    assert changed_networks == {
        "scene": {"scene"},
        "shadow": {"generator"},
        "re-render": {"renderer"},
    }


@pytest.mark.parametrize(
    ("name", "track"),
    [(name, track) for name, track in METHODS if track != 2 and name not in METHODS_WITHOUT_STAGES],
)
def test_last_convolution_runs_in_float32_under_bf16(name, track):
    model = create_tiny_model(name, track).eval()
    dtypes = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    image = torch.rand(1, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        model.relight(image, image if track == 3 else None)
    assert torch.bfloat16 in dtypes
    assert dtypes[-1] == torch.float32


# For each stage: steps on VIDIT's 300 scenes, batch size, learning rate, and its final factor.
PAPER_RECIPES = {
    ("drn", 1): [(40_000, 6, 1e-4, 1)] * 3,
    ("bpae", 1): [(40_000, 6, 1e-4, 1)],
    ("shadadv", 1): [(40_000, 6, 1e-4, 1)],
    ("pix2pix", 1): [(40_000, 6, 1e-4, 1)],
    ("unet", 1): [(40_000, 6, 1e-4, 1)],
    ("retinex-net", 1): [(100 * 19, 16, 1e-3, 0.1)] * 2,
    ("wdrn", 1): [(200 * 30, 10, 1e-4, 0.5)],
    ("cfrn", 3): [(4000, 16, 1e-4, 1), (20_000, 16, 1e-4, 1)],
    ("nrunet", 3): [(150 * 1500, 8, 1e-4, 0.25)] * 3,
    ("drnir", 1): [(30_000, 8, 1e-4, 0.25), (7500, 8, 1.25e-5, 1)],
    ("dmshn", 1): [(400 * 150, 2, 1e-4, 0.5)],
    ("hypervision", 1): [(500 * 25, 8, 1e-3, 0.01)],
    ("eunit", 1): [(200 * 75, 4, 1e-4, 1)],
    ("ian", 1): [(36_000, 5, 1e-4, 1)],
    ("sa-ae", 3): [(40_000, 6, 1e-4, 1)],
    ("dednet", 3): [(10_000, 6, 1e-4, 1), (20_000, 6, 1e-4, 1), (40_000, 6, 1e-4, 1)],
    ("nafnet", 1): [(200_000, 8, 1e-3, 0)],
    ("retinexformer", 1): [(150_000, 8, 2e-4, 0)],
    ("uformer", 1): [(150_000, 8, 2e-4, 0)],
    ("latent-intrinsics", 3): [(57_500, 32, 2e-4, 1)] * 2,
    ("dpenet", 2): [(30 * 375, 32, 1e-4, 1)] * 2,
    ("lightnet", 2): [(500 * 250, 32, 1e-3, 0.01)],
    ("efficientnet", 2): [(30 * 300, 32, 1e-4, 0.99**30)] * 5,
    ("i-resnet", 2): [(30 * 772, 14, 1e-4, 1)] * 20,
}


@pytest.mark.parametrize(("name", "track"), PAPER_RECIPES)
def test_paper_steps_and_learning_rates(name, track, training_images):
    training_images.scene_indices = range(300)
    model = create_model(name, track, {"width": 8} | get_small_backbones(name))
    actual = []
    for stage in model.stages(training_images):
        optimizer = stage.updates[0].optimizer([nn.Parameter(torch.ones(1))])
        learning_rate = optimizer.param_groups[0]["lr"]
        actual.append((stage.steps, stage.batch_size, learning_rate, stage.schedule(1 - 1e-9)))
    assert actual == [pytest.approx(stage) for stage in PAPER_RECIPES[name, track]]


@pytest.mark.parametrize(
    ("name", "stage_index", "function_path", "expected"),
    [
        ("drn", 0, "common.gan.compute_l1_loss", {"l1": 10}),
        ("drn", 1, "common.gan.compute_l1_loss", {"l1": 10}),
        ("drn", 2, "drn.recipes.compute_l1_loss", {"l1": 1}),
        ("eunit", 0, "aim2020.eunit.compute_l1_loss", {"source": 10, "target": 10, "relit": 10}),
        ("wdrn", 0, "aim2020.wdrn.compute_ssim_loss", {"ssim": 1}),
        ("dmshn", 0, "aim2020.dmshn.compute_ssim_loss", {"ssim": 0.005}),
        ("dmshn", 0, "aim2020.dmshn.compute_mse_loss", {"vgg": 0.006}),
        ("dmshn", 0, "aim2020.dmshn.compute_total_variation", {"variation": 2e-8}),
        (
            "retinex-net",
            0,
            "retinex.compute_l1_loss",
            {"reconstruction": 2, "crossed": 0.002, "reflectance": 0.01},
        ),
        ("retinex-net", 0, "retinex.compute_smoothness_loss", {"smoothness": 0.2}),
        ("retinex-net", 1, "retinex.compute_smoothness_loss", {"smoothness": 3}),
        ("ian", 0, "ian.compute_ssim_loss", {"ssim 1:1": 1, "ssim 1:2": 1, "ssim 1:4": 1}),
        ("latent-intrinsics", 0, "latent_intrinsics.method.compute_mse_loss", {"l2": 10}),
        ("latent-intrinsics", 0, "latent_intrinsics.method.compute_ssim_loss", {"ssim": 0.1}),
        (
            "latent-intrinsics",
            0,
            "latent_intrinsics.method.compute_uniformity_loss",
            {"intrinsics rate": 1e-4, "code rate": 1e-4},
        ),
        ("sa-ae", 0, "aim2020.saae.compute_ssim_loss", {"ssim": 1}),
    ],
)
def test_paper_loss_weights(
    name, stage_index, function_path, expected, training_images, monkeypatch
):
    monkeypatch.setattr(f"relightbench_baselines.{function_path}", lambda *_: torch.ones(()))
    model = create_model(
        name, max(track for method, track in METHODS if method == name), {"width": 4, "size": 64}
    )
    stage = model.stages(training_images)[stage_index]
    losses = stage.updates[0].loss(create_batch(stage), {})
    assert {key: losses[key].item() for key in expected} == pytest.approx(expected)


def test_drn_vgg_loss_weights_its_three_layers(training_images, monkeypatch):
    layer_distances = torch.tensor([1.0, 10, 100])
    outputs = iter([layer_distances, torch.zeros(3)])
    monkeypatch.setattr(VggFeatures, "forward", lambda *_: next(outputs))
    stage = create_model("drn", 1, {"width": 4}).stages(training_images)[2]
    (update,) = stage.updates
    loss = update.loss(create_batch(stage), {})["vgg"]
    assert loss.item() == pytest.approx(0.01 * (1 / 32 + 10 / 16 + 100 / 8))
    assert update.uses[0].layer_indices == [1, 6, 11]


def test_unet_learns_to_beat_copying(tmp_path):
    # With only a dozen scenes, the shading score depends on the seed and the CPU's precision.
    rendered = relightbench.render(tmp_path / "scenes", scenes=70, size=32)
    copy_psnr = train_tiny_model("copy", rendered, tmp_path / "copy").scores["psnr"]
    settings = {"width": 8, "batch_size": 8, "sources": "track1"}
    untrained, trained = (
        train_tiny_model("unet", rendered, tmp_path / str(steps), settings | {"steps": steps})
        for steps in (1, 300)
    )
    assert trained.scores["psnr"] > max(copy_psnr, untrained.scores["psnr"]) + 2
    assert trained.diagnostics["shading"]["mean"] > 0.05
