"""Scoring of images and archives in the forms that users submit."""

import io
import json
import shutil
import struct
import zipfile
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import relightbench
from relightbench.errors import ValidationError
from relightbench.io import images
from tests.io.exif import create_exif
from tests.support import (
    FAST_METRICS,
    REAL,
    add_noise,
    create_image,
    create_random_lpips_weights,
    load_image,
    needs_shared,
    read_directory,
    run_cli,
    save_image,
    write_zip,
)


def score_submission(pair, path=None, **options):
    options = {"metrics": "psnr,ssim"} | options
    return relightbench.evaluate(path or pair.preds, track=1, truth=pair.truth, **options)


def get_error_message(pair, path=None):
    result = run_cli(
        "evaluate",
        "--track",
        1,
        path or pair.preds,
        "--truth",
        pair.truth,
        *FAST_METRICS,
        exit_code=1,
    )
    assert result.stdout == ""
    return result.stderr


def add_alpha(pixels, level=255):
    return np.dstack([pixels, np.full(pixels.shape[:2], level, np.uint8)])


LOSSLESS_WRITERS = {
    "rgba": ("Image300.png", lambda path, x: save_image(path, add_alpha(x))),
    "bmp": ("Image300.bmp", save_image),
    "tiff": ("Image300.tif", save_image),
    "tiff-lzw-rgba": (
        "Image300.tiff",
        lambda path, x: save_image(path, add_alpha(x), compression="tiff_lzw"),
    ),
    "tiff-planes": (
        "Image300.tif",
        lambda path, x: tifffile.imwrite(
            path, x.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
        ),
    ),
    "webp": ("Image300.webp", lambda path, x: save_image(path, x, lossless=True)),
    "upper-suffix": ("Image300.PNG", save_image),
    "lower-name": ("image300.png", save_image),
    "suffixed": ("Image300_fake_B.png", save_image),
    "prefixed": ("pred_Image300.png", save_image),
    "png-16": (
        "Image300.png",
        lambda path, x: cv2.imwrite(str(path), x[..., ::-1] * np.uint16(257)),
    ),
    "tiff-16": ("Image300.tif", lambda path, x: tifffile.imwrite(path, x * np.uint16(257))),
}


@pytest.mark.parametrize("side", ["preds", "truth"])
@pytest.mark.parametrize("file_format", LOSSLESS_WRITERS)
def test_lossless_encodings_score_identically(pair, file_format, side):
    clean = score_submission(pair)
    (name, write) = LOSSLESS_WRITERS[file_format]
    if side == "truth" and file_format in ("suffixed", "prefixed"):
        name = "IMAGE300.png"  # The truth decides the names.
    path = getattr(pair, side) / "Image300.png"
    pixels = load_image(path)
    path.unlink()
    write(path.with_name(name), pixels)
    result = score_submission(pair)
    assert (result.scores, result.signature, result.notes) == (clean.scores, clean.signature, [])
    assert result.predictions_hash == clean.predictions_hash


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
@pytest.mark.parametrize("colours", [4, 200])
def test_palette_images_decode_like_pillow(tmp_path, suffix, colours):
    paletted = Image.fromarray(create_image(0)).quantize(colours)
    paletted.save(path := tmp_path / f"image.{suffix}")
    assert np.array_equal(images.decode_image(path.read_bytes()).pixels, paletted.convert("RGB"))


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_samples_are_rounded_to_8_bits(channels):
    levels = np.arange(65536, dtype=np.uint16).reshape(256, 256, 1).repeat(channels, 2)
    decoded = images.decode_image(cv2.imencode(".png", levels)[1].tobytes())
    assert np.array_equal(decoded.pixels[..., 1], np.round(levels[..., 0] / 65535 * 255))


def test_wrapper_directories_and_system_files_are_ignored(pair, tmp_path):
    clean = score_submission(pair)
    files = read_directory(pair.preds)
    system_files = dict.fromkeys(
        ["__MACOSX/a/Image300.png", "a/._Image301.png", ".DS_Store", "a/Thumbs.db"], b"x"
    )
    members = {f"mon équipe\\run 1\\{name}": data for name, data in files.items()} | system_files
    archive = write_zip(tmp_path / "é dossier" / "my entry.ZIP", members)
    for name, data in members.items():
        path = tmp_path / "ün zipped" / name.replace("\\", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    for path in (archive, tmp_path / "ün zipped"):
        result = score_submission(pair, path)
        assert (result.scores, result.notes) == (clean.scores, [])


@pytest.mark.parametrize(
    ("name", "change", "options", "note"),
    [
        ("Image300.png", lambda x: x[..., 1], {}, "grey"),
        ("Image300.png", lambda x: add_alpha(x, 100), {}, "alpha"),
        ("Image300.tif", lambda x: add_alpha(x, 100), {}, "alpha"),
        ("Image300.png", np.array, {"format": "JPEG"}, "JPEG"),
        ("Image300.jfif", np.array, {"format": "JPEG"}, "JPEG"),
        ("Image300.tif", np.array, {"compression": "jpeg"}, "JPEG"),
        ("Image300.avif", np.array, {"speed": 10}, "AVIF"),
    ],
)
def test_unusual_encodings_are_scored_with_a_note(pair, name, change, options, note):
    pixels = load_image(pair.first)
    pair.first.unlink()
    path = save_image(pair.preds / name, change(pixels), **options)
    stored = load_image(path)
    result = score_submission(pair)
    assert result.items[0]["psnr"] == relightbench.psnr(stored, create_image(300))
    assert any(note in text and name in text for text in result.notes)


def write_tagged(path, upright, orientation):
    """Save `upright` as a camera would, and return the stored pixels."""
    quarter_turns = {3: 2, 6: 1, 8: 3}[orientation]
    stored = np.ascontiguousarray(np.rot90(upright, quarter_turns))
    save_image(path, stored, exif=create_exif(orientation))
    return stored


@pytest.mark.parametrize("sides", [["preds"], ["truth"], ["preds", "truth"]])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exif_orientation_is_applied_to_predictions_and_truth(pair, sides, orientation):
    clean = score_submission(pair)
    for side in sides:
        path = getattr(pair, side) / "Image300.png"
        write_tagged(path, load_image(path), orientation)
    result = score_submission(pair)
    assert (result.scores, result.signature) == (clean.scores, clean.signature)


@pytest.mark.parametrize(("width", "orientation"), [(64, 6), (64, 3), (48, 8)])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_disregarded_exif_orientation_is_an_error(pair, width, orientation, scale):
    upright = create_image(300, 48, width)
    stored = write_tagged(pair.truth / "Image300.png", upright, orientation)
    save_image(pair.first, images.scale_image(add_noise(stored // 2, sigma=2), scale))
    for resize in (False, True):
        with pytest.raises(ValidationError, match=f"EXIF orientation {orientation}") as raised:
            score_submission(pair, resize=resize)
        assert "--resize" not in str(raised.value)
    assert "EXIF" in relightbench.validate(pair.preds, track=1, inputs=pair.truth).problems[0]
    save_image(pair.first, upright, exif=create_exif(orientation))
    with pytest.raises(ValidationError, match="remove the tag"):
        score_submission(pair)


def test_exchanged_sides_name_exif_although_only_the_input_was_tagged(pair):
    save_image(pair.truth / "Image300.png", create_image(300, 48, 60))
    save_image(pair.first, create_image(300, 60, 48))
    with pytest.raises(ValidationError, match=r"48 x 60, not 60 x 48; its sides .* EXIF"):
        score_submission(pair)


def test_unreadable_format_is_an_error_unless_a_readable_copy_exists(pair):
    clean = score_submission(pair)
    save_image(pair.preds / "Image300.ppm", create_image(0))
    result = score_submission(pair)
    assert result.scores == clean.scores
    assert "Image300.ppm" in result.notes[0]
    pair.first.unlink()
    assert "Image300.ppm is a Netpbm file" in get_error_message(pair)
    save_image(pair.truth / "Image303.gif", create_image(0))
    assert "Image303.gif is a GIF file" in get_error_message(pair)


def test_extra_images_are_named_and_not_scored(pair):
    clean = score_submission(pair)
    save_image(pair.preds / "Image3001.png", create_image(1))
    (pair.preds / "Image300.npy").write_bytes(b"depth")
    result = score_submission(pair)
    assert result.scores == clean.scores
    assert "Image3001.png" in result.notes[0]


def test_every_problem_is_listed_at_once(pair):
    for number in range(303, 307):
        save_image(pair.truth / f"Image{number}.png", create_image(number))
    save_image(pair.preds / "Image300_real_A.png", create_image(0))
    save_image(pair.preds / "Image301.png", create_image(0, 48, 47))
    (pair.preds / "Image302.png").write_bytes((pair.truth / "Image302.png").read_bytes()[:900])
    (pair.preds / "Image303.png").write_bytes(b"")
    (pair.preds / "Image304.png").write_text("<html>")
    save_image(pair.preds / "9.png", create_image(0))
    message = get_error_message(pair)
    for expected in [
        "Image300 is there more than once (Image300.png, Image300_real_A.png)",
        "Image301.png is 47 x 48, not 48 x 48",
        "Image302.png is truncated",
        "Image303.png is empty",
        "Image304.png is not a PNG",
        "add Image305, Image306",
        "match no item: 9.png",
    ]:
        assert expected in message


@pytest.mark.parametrize("file_format", ["JPEG", "BMP", "TIFF", "WEBP"])
def test_truncated_images_are_rejected(pair, file_format):
    data = save_image(pair.first, create_image(0), format=file_format).read_bytes()
    pair.first.write_bytes(data[: len(data) * 4 // 5])
    assert "Image300.png is " in get_error_message(pair)


def test_test_names_are_not_paired_by_position(pair):
    for number in range(3):
        (pair.preds / f"Image{300 + number}.png").rename(pair.preds / f"Image{345 + number}.png")
    assert "3 of 3 items are missing" in get_error_message(pair)


def test_resize_option_is_recorded_in_the_signature(pair):
    assert "resize" not in score_submission(pair, resize=True).signature
    save_image(pair.first, small := create_image(300, 24, 24))
    result = score_submission(pair, resize=True)
    enlarged = cv2.resize(small, (48, 48), interpolation=cv2.INTER_CUBIC)
    assert result.items[0]["psnr"] == relightbench.psnr(enlarged, create_image(300))
    assert "resize:bicubic" in result.signature


def write_patched_zip(path, members, offset, field):
    """A zip with one field of each central directory entry overwritten."""
    data = bytearray(write_zip(path, members).read_bytes())
    at = -1
    while (at := data.find(b"PK\x01\x02", at + 1)) >= 0:
        data[at + offset : at + offset + len(field)] = field
    path.write_bytes(data)
    return path


def test_unreadable_zips_are_rejected(pair, tmp_path):
    files = read_directory(pair.preds)
    path = tmp_path / "entry.zip"
    whole = write_zip(path, files).read_bytes()
    path.write_bytes(whole[:-200])
    assert "damaged or not a zip" in get_error_message(pair, path)
    path.write_bytes(whole[:500] + b"garbled" + whole[507:])
    assert "Image300.png cannot be unzipped" in get_error_message(pair, path)
    assert "encrypted" in get_error_message(pair, write_patched_zip(path, files, 8, b"\x01\x00"))
    assert "no images, only inner.zip" in get_error_message(
        pair, write_zip(path, {"inner.zip": whole})
    )
    assert "does not exist" in get_error_message(pair, tmp_path / "nowhere")


def test_limits_are_applied_from_the_headers(pair, tmp_path):
    path = tmp_path / "entry.zip"
    claimed = write_patched_zip(
        path, dict.fromkeys("abcde", b"x"), 24, struct.pack("<I", 4_000_000_000)
    )
    assert "16 GiB" in get_error_message(pair, claimed)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(100_001):
            archive.mkdir(str(number))
    assert "100,000 members" in get_error_message(pair, path)
    for side in (8001, 60_000):
        data = bytearray(save_image(pair.first, create_image(0)).read_bytes())
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        pair.first.write_bytes(data)
        assert "64 megapixels" in get_error_message(pair)


def test_empty_or_damaged_truth_is_rejected(pair):
    (pair.truth / "Image301.png").write_bytes(b"")
    with pytest.raises(ValidationError, match=r"(?s)the truth.*Image301.png is empty"):
        score_submission(pair)
    shutil.rmtree(pair.truth)
    pair.truth.mkdir()
    assert "holds no images" in get_error_message(pair)


def test_identical_prediction_has_infinite_psnr(pair):
    shutil.copy(pair.truth / "Image300.png", pair.first)
    result = score_submission(
        pair, metrics="psnr,mps", lpips_weights=create_random_lpips_weights("alex")
    )
    record = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert record["items"][0] == {"name": "Image300", "psnr": None, "ssim": 1, "lpips": 0, "mps": 1}
    others = (record["items"][1]["psnr"] + record["items"][2]["psnr"]) / 2
    assert record["scores"]["psnr"] is None
    assert record["finite_psnr"] == {"mean": pytest.approx(others), "count": 2}
    table = run_cli(
        "evaluate", "--track", 1, pair.preds, "--truth", pair.truth, *FAST_METRICS
    ).stdout
    assert f"inf ({others:.4f} over the other 2)" in table


@pytest.mark.parametrize(
    ("change", "hint"), [(lambda x: x[..., ::-1], "swapped"), (np.zeros_like, "all black")]
)
def test_saving_mistakes_get_a_note(pair, change, hint):
    for path in pair.preds.iterdir():
        save_image(path, change(add_noise(load_image(path))))
    result = score_submission(pair)
    assert result.scores
    assert hint in result.notes[0]


@needs_shared
def test_real_outputs_of_wrong_size_or_channel_order_are_detected(tmp_path):
    options = {"track": 1, "truth": REAL / "truth", "metrics": "psnr"}
    with pytest.raises(ValidationError, match="256 x 256, not 1024 x 1024"):
        relightbench.evaluate(REAL / "outputs-256", **options)
    assert len(relightbench.evaluate(REAL / "outputs-256", resize=True, **options).notes) == 1
    for path in (REAL / "truth").iterdir():
        save_image(tmp_path / path.name, load_image(path)[..., ::-1], compress_level=0)
    assert "swapped" in relightbench.evaluate(tmp_path, **options).notes[0]


def test_lossy_webp_gets_a_note_and_a_large_profile_none(pair):
    pixels = load_image(pair.first)
    clean = score_submission(pair)
    save_image(pair.first, pixels, icc_profile=np.random.default_rng(0).bytes(1_300_000))
    assert (score_submission(pair).scores, score_submission(pair).notes) == (clean.scores, [])
    save_image(pair.first, add_alpha(pixels, 254), format="WEBP", quality=80)
    assert any("lossy WebP" in note for note in score_submission(pair).notes)


@pytest.mark.parametrize("file_format", ["TIFF", "PNG", "WEBP"])
def test_multi_frame_images_are_rejected(pair, file_format):
    save_image(
        pair.first,
        create_image(0),
        format=file_format,
        save_all=True,
        append_images=[Image.fromarray(create_image(1))],
    )
    assert "several pages" in get_error_message(pair)


def test_errors_name_float_tiff_and_deflate64(pair, tmp_path):
    archive = write_patched_zip(tmp_path / "entry.zip", read_directory(pair.preds), 10, b"\x09\x00")
    assert "compressed with deflate64" in get_error_message(pair, archive)
    tifffile.imwrite(pair.first, np.float32(create_image(0) / 255), photometric="rgb")
    assert "floats" in get_error_message(pair)


def test_psnr_rejects_an_oversized_data_range():
    truth = create_image(0) / 255
    with pytest.raises(relightbench.RelightbenchError, match="under 1% of data_range=255"):
        relightbench.psnr(truth / 2, truth, data_range=255)
    assert relightbench.psnr(truth * 0 + 1, truth * 0, data_range=255) == pytest.approx(
        48.13, abs=0.01
    )


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(["", "synthetic private"]))
def test_encode_png_round_trips_through_pillow(height, width, mark):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    for pixels in (noise, noise[::-1, ::-1, ::-1]):
        content = images.encode_png(pixels, mark)
        Image.open(io.BytesIO(content)).verify()
        image = Image.open(io.BytesIO(content))
        assert np.array_equal(image, pixels)
        assert image.info.get("relightbench", "") == mark
