"""The image decoder and encoder, against Pillow."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from relightbench.io import images
from tests.io.exif import create_exif
from tests.support import create_image

PIXELS = create_image(0, 32, 48)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode(pixels, file_format, **options):
    buffer = io.BytesIO()
    if file_format == "HEIC":
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(buffer, **options)
    else:
        Image.fromarray(pixels).save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def orient_with_pillow(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    return np.array(ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("file_format", "options"),
    [
        ("PNG", {}),
        ("JPEG", {}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("TIFF", {"compression": "jpeg"}),
        ("WEBP", {"lossless": True}),
        ("AVIF", {"speed": 10}),
    ],
)
def test_every_orientation_equals_pillow(file_format, options):
    stored = images.decode_image(encode(PIXELS, file_format, **options)).pixels
    for orientation in range(1, 9):
        data = encode(PIXELS, file_format, exif=create_exif(orientation), **options)
        decoded = images.decode_image(data)
        assert np.array_equal(decoded.pixels, orient_with_pillow(stored, orientation)), orientation
        assert decoded.orientation == orientation
        assert images.read_image_size(io.BytesIO(data)) == images.get_image_size(decoded.pixels)
        restored = images.orient_pixels(decoded.pixels, images.invert_orientation(orientation))
        assert np.array_equal(restored, stored)


def test_png_orientation_after_the_pixel_data_is_applied():
    chunk = b"eXIf" + create_exif(6).tobytes().removeprefix(b"Exif\0\0")
    data = encode(PIXELS, "PNG")
    framed = struct.pack(">I", len(chunk) - 4) + chunk + zlib.crc32(chunk).to_bytes(4)
    data = data[:-12] + framed + data[-12:]
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == (32, 48)
    assert np.array_equal(images.decode_image(data).pixels, expected)


@pytest.mark.parametrize("orientation", [0, 9])
def test_invalid_orientation_is_ignored(orientation):
    decoded = images.decode_image(encode(PIXELS, "PNG", exif=create_exif(orientation)))
    assert np.array_equal(decoded.pixels, PIXELS)


@pytest.mark.parametrize("orientation", [1, 6])
def test_lossless_heic_is_oriented_once(orientation):
    lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    exif = create_exif(orientation).tobytes()
    data = encode(PIXELS, "HEIC", exif=exif, icc_profile=SRGB_PROFILE, **lossless)
    decoded = images.decode_image(data)
    assert np.array_equal(decoded.pixels, orient_with_pillow(PIXELS, orientation))
    assert decoded.icc_profile == SRGB_PROFILE
    assert images.read_image_size(io.BytesIO(data)) == images.get_image_size(decoded.pixels)
    with pytest.raises(images.ImageError, match="truncated or damaged"):
        images.decode_image(data[: len(data) * 4 // 5])


@pytest.mark.parametrize(
    ("create_file", "codec"),
    [
        (lambda: encode(PIXELS, "TIFF", compression="jpeg", quality=95), "JPEG"),
        (lambda: encode_tiff(PIXELS, compression="jpeg"), "JPEG"),  # stored as YCbCr
        (lambda: encode_tiff(PIXELS, compression="webp"), "WebP"),
        (lambda: encode(PIXELS, "AVIF", quality=95, speed=10), "AVIF"),
        (lambda: imagecodecs.avif_encode(PIXELS * np.uint16(4), bitspersample=10), "AVIF"),
        (lambda: encode(PIXELS, "HEIC", quality=95, chroma=444), "HEIC"),
    ],
)
def test_lossy_codecs_decode_with_a_note(create_file, codec):
    decoded = images.decode_image(create_file())
    assert np.abs(decoded.pixels.astype(int) - PIXELS).mean() < 8
    assert decoded.notes == (f"{codec} data, whose compression changes the scores",)


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda: imagecodecs.exr_encode(PIXELS.astype(np.float16)), "OpenEXR"),
        (lambda: imagecodecs.jpegxl_encode(PIXELS), "JPEG XL"),
        (lambda: encode(PIXELS, "JPEG2000"), "JPEG 2000"),
        (lambda: encode(PIXELS, "GIF"), "GIF"),
        (lambda: encode(PIXELS, "PPM"), "Netpbm"),
        (lambda: encode_tiff(PIXELS, extratags=[(50706, "B", 4, b"\1\4\0\0")]), "camera raw"),
        (lambda: encode_tiff(PIXELS[..., 0] // 16, bitspersample=4), "4-bit"),
        (lambda: encode(PIXELS, "AVIF", speed=10)[:40], "truncated or damaged"),
    ],
)
def test_unreadable_formats_are_named(create_file, message):
    with pytest.raises(images.ImageError, match=message):
        images.decode_image(create_file())


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP"])
def test_one_bit_images_decode_to_black_and_white(file_format):
    is_white = PIXELS[..., 0] > 128
    decoded = images.decode_image(encode(is_white, file_format))
    assert np.array_equal(decoded.pixels[..., 0], is_white * 255)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_alpha_and_icc_profile_survive_decoding_and_encoding(file_format):
    rgba = np.dstack([PIXELS, create_image(1, 32, 48)[..., 0]])
    decoded = images.decode_image(
        encode(rgba, file_format, exif=create_exif(6), icc_profile=SRGB_PROFILE)
    )
    data = images.encode_png(decoded.pixels, alpha=decoded.alpha, icc_profile=decoded.icc_profile)
    with Image.open(io.BytesIO(data)) as image:
        assert np.array_equal(image, orient_with_pillow(rgba, 6))
        assert image.info["icc_profile"] == SRGB_PROFILE


def test_profile_of_another_colour_space_is_dropped():
    grey_profile = SRGB_PROFILE[:16] + b"GRAY" + SRGB_PROFILE[20:]
    data = encode(PIXELS[..., 0], "JPEG", icc_profile=grey_profile)
    assert images.decode_image(data).icc_profile is None


@pytest.mark.parametrize("mark", ["", "synthetic private"])
def test_jpeg_keeps_its_mark(mark):
    decoded = images.decode_image(images.encode_jpeg(PIXELS, 90, mark))
    assert decoded.mark == mark
    assert np.array_equal(
        decoded.pixels, Image.open(io.BytesIO(encode(PIXELS, "JPEG", quality=90)))
    )
