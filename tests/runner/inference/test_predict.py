"""`predict` on photos."""

import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import relightbench
from relightbench import RelightbenchError
from tests.support import create_image, load_image, read_directory, run_cli, save_image


def test_photo_is_turned_upright_and_keeps_its_profile_and_alpha(workspace):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    pixels = np.dstack([create_image(0, 20, 90), create_image(1, 20, 90)[..., 0]])
    photo = save_image(workspace.path / "photo.png", pixels, exif=exif, icc_profile=profile)
    run_cli("predict", "copy", photo, "--out", "relit.png")
    with Image.open("relit.png") as image:
        assert np.array_equal(np.array(image), np.rot90(pixels, -1))
        assert image.info["icc_profile"] == profile
        assert 0x0112 not in image.getexif()


@pytest.mark.parametrize("out", ["inputs", "inputs/a.png"])
def test_existing_output_is_not_overwritten(workspace, out):
    before = read_directory(workspace.path)
    message = run_cli("predict", "copy", "inputs/a.png", "--out", out, exit_code=1).stderr
    assert "already exists" in message
    assert read_directory(workspace.path) == before


@pytest.mark.parametrize("out", ["up.zip", "up.png", "up"])
def test_second_of_two_simultaneous_outputs_fails_and_the_first_is_kept(workspace, out):
    first = {}

    def relight_slowly(image):
        if not first:  # The other command finishes meanwhile.
            relightbench.predict("copy", ["inputs/a.png"], out)
            first.update(read_directory(workspace.path))
        return image * 0

    with pytest.raises(RelightbenchError, match="exists"):
        relightbench.predict(relight_slowly, ["inputs/a.png"], out)
    assert read_directory(workspace.path) == first


def test_only_a_guide_file_serves_every_input(workspace):
    def copy_guide(image, guide):
        return guide

    guide = save_image(workspace.path / "guides/a.png", create_image(50))
    with pytest.raises(RelightbenchError, match="no guide is named like b, c"):
        relightbench.predict(copy_guide, ["inputs"], "out", guide="guides")
    relightbench.predict(copy_guide, ["inputs"], "out", guide=guide)
    assert np.array_equal(load_image("out/c.png"), create_image(50))
    relightbench.predict(copy_guide, ["inputs"], "named", guide="truth")
    assert np.array_equal(load_image("named/c.png"), load_image("truth/c.png"))
    save_image(workspace.path / "inputs/guide/a.png", create_image(50))
    with pytest.raises(RelightbenchError, match="no guide is named like b, c"):
        relightbench.predict(copy_guide, ["inputs"], "beside")
    unguided = run_cli("predict", "copy", "inputs", "--track", 1, "--out", "unguided")
    assert "were not used: guide/a.png" in unguided.stderr


def test_predict_and_run_give_the_same_images_for_the_same_options(workspace):
    workspace.write_module(
        "signed",
        """
        import torch

        class Signed(torch.nn.Conv2d):
            def forward(self, image):
                return {"relit": super().forward(image) + self.noise * torch.randn_like(image)}

        def build(noise):
            model = Signed(3, 3, 1)
            model.noise = noise
            return model
        """,
    )
    state_dicts = {key: torch.nn.Conv2d(3, 3, 1).state_dict() for key in ("net", "ema")}
    torch.save(state_dicts, "weights.pth")
    options = ["--weights", "weights.pth", "--weights-key", "net", "--arg", "noise=0.1"]
    options += ["--value-range=-1,1", "--output-key", "relit", "--size", 40, "--tile", 32]
    options += ["--seed", 3]
    workspace.run_cli("signed:build", *options, "--out", "run")
    run_cli("predict", "signed:build", "inputs", *options, "--device", "cpu", "--out", "up.zip")
    run_cli("predict", "run", "inputs/b.png", "--trust-code", "--device", "cpu", "--out", "b.png")
    expected = (workspace.path / "run/predictions/b.png").read_bytes()
    with zipfile.ZipFile("up.zip") as archive:
        assert archive.read("b.png") == expected
        assert b"No Extra Data [0] : unknown" in archive.read("readme.txt")
    assert (workspace.path / "b.png").read_bytes() == expected


def test_track_selects_the_task_of_a_function(workspace):
    relightbench.predict(lambda image: ([90], [2500]), "inputs", "out", track=2)
    assert (workspace.path / "out/results.csv").read_text().count("2500") == 3
    with pytest.raises(RelightbenchError, match="is for track 2, got track=1"):
        relightbench.predict("constant", "inputs", "other", track=1)
