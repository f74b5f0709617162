import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import numpy as np
import psutil
import pytest
from PIL import Image, ImageSequence

import relightbench
from relightbench import DataRoot, Light, RelightbenchError
from relightbench.benchmarks.registry import find_benchmark
from relightbench.benchmarks.vidit.lights import DIRECTIONS, KELVINS
from relightbench.benchmarks.vidit.tone_curve import compute_light_color
from relightbench.data.root import open_benchmark_data
from relightbench.io import images
from relightbench.synthetic.scene_layout import create_layout
from relightbench.synthetic.verification import verify_data
from relightbench.synthetic.workers import RenderTask, run_render_tasks
from tests.support import FORMATS, REAL, load_image, needs_shared, read_directory, run_cli

OPTIONS = {"scenes": 15, "size": 64}


def compute_shadow_bearing_errors(scenes):
    """Return the angle in degrees between the shadows and the light rays, for each direction."""
    offsets = np.zeros((8, 2))
    for frames in scenes:
        gray = np.mean(frames, axis=3)
        median = np.median(gray, axis=0)
        shadows = (gray < 0.3 * median) & (median > 60)
        center = np.argwhere(shadows)[:, 1:].mean(axis=0)
        for direction, shadow in enumerate(shadows):
            offsets[direction] += (
                (np.argwhere(shadow) - center).sum(axis=0) / (shadow.sum() + 1) / len(median)
            )
    down, right = (offsets - offsets.mean(axis=0)).T
    bearings = np.degrees(np.arctan2(-right / right.std(), down / down.std()))
    return abs((bearings - np.arange(0, 360, 45) + 180) % 360 - 180)


def test_rendered_shadows_fall_away_from_the_named_direction(rendered):
    scenes = rendered.scenes().values()
    frames = [
        [scene[Light.named(direction, 5500)].read() for direction in DIRECTIONS] for scene in scenes
    ]
    assert compute_shadow_bearing_errors(frames).max() < 45


@needs_shared
def test_real_shadows_fall_away_from_the_named_direction():
    scenes = []
    for name in "ACD":  # B is a cliff, with no ground for shadows to fall on.
        with Image.open(REAL / "directions" / f"{name}_directions.gif") as gif:
            scenes.append([np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)])
    assert compute_shadow_bearing_errors(scenes).max() < 45


def test_black_bodies_lie_on_the_planckian_locus():
    from skimage.color.colorconv import xyz_from_rgb

    for kelvin, chromaticity in [(2856, (0.4476, 0.4074)), (6500, (0.3135, 0.3237))]:
        xyz = xyz_from_rgb @ compute_light_color(kelvin)
        assert xyz[:2] / xyz.sum() == pytest.approx(chromaticity, abs=1e-3)


def test_blue_to_red_ratio_increases_with_temperature(rendered):
    scene = rendered.scenes()["Image000"]
    means = [scene[Light.named("S", kelvin)].read().mean((0, 1)) for kelvin in KELVINS]
    assert np.all(np.diff([blue / red for red, _, blue in means]) > 0)


def read_public_files(directory):
    return {
        path: content
        for path, content in read_directory(directory).items()
        if "private" not in path and "/test/" not in path
    }


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_sigint_stops_render_and_leaves_only_complete_files(rendered, tmp_path):
    command = ["data", "render", tmp_path, "--scenes", "15", "--size", "64"]
    with subprocess.Popen(
        [sys.executable, "-m", "relightbench", *command],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and len(list(tmp_path.rglob("Image*.png"))) < 100:
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        workers = [child for child in children if "resource_tracker" not in str(child.cmdline())]
        os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole foreground group.
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert stderr.splitlines()[-1] == "Aborted!"
    assert "LLVM" not in stderr
    assert [worker for worker in workers if worker.is_running()] == []
    expected = read_public_files(rendered.path)
    partial = read_directory(tmp_path)
    assert [path for path in partial if partial[path] != expected[path]] == ["render.json"]
    with pytest.raises(RelightbenchError, match="unfinished"):
        DataRoot(tmp_path).scenes()

    inodes = {path: path.stat().st_ino for path in tmp_path.rglob("*.png")}
    relightbench.render(tmp_path, **OPTIONS)
    assert read_directory(tmp_path) == expected
    assert inodes == {path: path.stat().st_ino for path in inodes}


def test_worker_failure_is_reported_with_its_cause():
    task = RenderTask("math:sqrt", ("text",), ["image.png"])
    with pytest.raises(RelightbenchError, match=r"code 1 on image\.png: TypeError"):
        run_render_tasks([task], print, pixel_count=1)


def blacken_region(path, region):
    pixels = load_image(path).copy()
    pixels[region] = 0
    path.write_bytes(images.encode_png(pixels, "synthetic"))


def list_damaged_parts(directory):
    status = verify_data(open_benchmark_data(find_benchmark(None, 2), directory))
    damaged = [row[-1] for row in status.rows if row[-1].startswith("damaged")]
    assert all("new directory" in remedy for remedy in status.repair_commands)
    return damaged


def test_verify_finds_incomplete_frames_of_renderer_2(rendered, tmp_path):
    copy = shutil.copytree(rendered.path, tmp_path / "copy", ignore=shutil.ignore_patterns("test*"))
    record = json.loads((copy / "render.json").read_text())
    (copy / "render.json").write_text(json.dumps(record | {"renderer": 2}))
    path = next(copy.rglob("Image001_5500_S.png"))
    blacken_region(path, np.s_[48:, 16:32])
    assert list_damaged_parts(copy) == [f"damaged: {path.relative_to(copy).as_posix()}"]


def test_verify_finds_incomplete_frames_of_renderer_1(tmp_path):
    with tarfile.open(FORMATS / "render-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "render-1"
    path = max(directory.glob("track1/validation/*.png"), key=lambda path: load_image(path).mean())
    assert list_damaged_parts(directory) == []
    blacken_region(path, np.s_[16:, :16])
    assert list_damaged_parts(directory) == [f"damaged: track1/validation/{path.name}"]


def test_shading_matches_mitsuba():
    import mitsuba

    from relightbench.synthetic.shading import SurfaceSamples
    from relightbench.synthetic.tracing import RayTracer

    layout = create_layout(np.random.default_rng([0, 1]))
    tracer = RayTracer(layout.parts)
    hits = tracer.trace(
        layout.camera_position, layout.camera_target, layout.field_of_view, (40, 40)
    )
    positions, normals, views = (v[hits.mask] for v in (hits.positions, hits.normals, hits.views))
    samples = SurfaceSamples(positions, normals, views, np.full(len(positions), 0.3))
    light = np.array(layout.get_light_position(45))
    actual = [np.bincount(samples.order, v) for v in samples.shade(light, tracer.triangles)]

    bsdfs = [
        mitsuba.load_dict({"type": "diffuse", "reflectance": 1.0}, parallel=False),
        mitsuba.load_dict(
            {"type": "roughconductor", "distribution": "ggx", "alpha": 0.3}, parallel=False
        ),
    ]
    expected = np.zeros((2, len(positions)))
    for index, (position, normal, view) in enumerate(zip(positions, normals, views, strict=True)):
        origin = position + 1e-3 * normal
        distance = np.linalg.norm(light - origin)
        ray = mitsuba.Ray3f(origin.tolist(), ((light - origin) / distance).tolist())
        ray.maxt = distance
        if not tracer._scene.ray_test(ray):
            frame = mitsuba.Frame3f(normal.tolist())
            interaction = mitsuba.SurfaceInteraction3f()
            interaction.wi = frame.to_local(view.tolist())
            for values, bsdf in zip(expected, bsdfs, strict=True):
                value = bsdf.eval(mitsuba.BSDFContext(), interaction, frame.to_local(ray.d))
                values[index] = value[0] / distance**2
    assert 0.1 < (expected[0] == 0).mean() < 0.9
    assert np.isclose(actual, expected, rtol=1e-3, atol=1e-7).mean() > 0.998


def test_bands_of_rows_join_to_the_same_image(monkeypatch):
    from relightbench.synthetic import renderer

    light = Light.named("E", 5500)
    expected = renderer.SceneRenderer([0, 1], 64, [2]).render_image(light)
    monkeypatch.setattr(renderer, "_MAX_BAND_SAMPLES", 24 * 256)
    actual = renderer.SceneRenderer([0, 1], 64, [2]).render_image(light)
    differences = (actual.astype(float) - expected).reshape(8, 8, 8, 8, 3).mean(axis=(1, 3))
    assert abs(differences).max() < 10  # Only the sampling noise differs.


def test_render_rejects_a_directory_with_other_content(rendered, tmp_path):
    copy = shutil.copytree(rendered.path, tmp_path / "copy")
    with pytest.raises(RelightbenchError, match="a render with seed 0"):
        relightbench.render(copy, seed=1, **OPTIONS)
    (copy / "thesis.tex").write_text("text")
    with pytest.raises(RelightbenchError, match=r"also contains thesis\.tex"):
        relightbench.render(copy, **OPTIONS)
    with pytest.raises(RelightbenchError, match=r"contains copy/.*render into a new directory"):
        relightbench.render(tmp_path, **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    assert (copy / "thesis.tex").read_text() == "text"


def test_secret_seed_is_random_and_stored_only_under_private(rendered, tmp_path):
    files = read_directory(rendered.path)
    seed = json.loads(files["private/seed.json"])["seed"]
    assert [name for name, content in files.items() if seed.encode() in content] == [
        "private/seed.json"
    ]
    assert all(name.startswith("private/") for name in files if "test_gt" in name)
    public = shutil.copytree(
        rendered.path, tmp_path / "public", ignore=shutil.ignore_patterns("private", "test")
    )
    relightbench.render(public, private=True, **OPTIONS)
    assert read_directory(public)["track1/test/Image015.png"] != files["track1/test/Image015.png"]
    result = relightbench.evaluate(
        rendered.path / "track1/test", track=1, data=rendered.path, split="test", metrics="psnr"
    )
    assert result.private
    assert result.synthetic


def test_data_show_and_status_accept_a_render(rendered, tmp_path):
    run_cli("data", "show", 3, "--data", rendered.path, "--out", tmp_path / "sheet.png")
    assert load_image(tmp_path / "sheet.png").shape[1] > 8 * 192
    run_cli(
        "data", "show", 4, "--data", rendered.path, "--out", tmp_path / "sheet.png", exit_code=1
    )
    report = run_cli("data", "status", "--data", rendered.path).stdout
    assert "synthetic" in report
    assert "To mend" not in report
