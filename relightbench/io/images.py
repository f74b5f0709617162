"""Decodes, encodes and resizes images as H x W x 3 arrays of 8-bit RGB."""

import io
import re
import struct
import warnings
import zlib
from dataclasses import dataclass
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from relightbench.errors import RelightbenchError
from relightbench.utils.hashing import hash_bytes

Pixels = NDArray[np.uint8]
IntensityArray = NDArray[Any]  # like Pixels, or floats from 0 to 255
Size = tuple[int, int]  # width, height

MAX_PIXEL_COUNT = 64_000_000
READABLE_SUFFIXES = frozenset(
    {".png", ".bmp", ".tif", ".tiff", ".webp", ".jpg", ".jpeg", ".jpe", ".jfif"}
    | {".avif", ".heic", ".heif", ".hif"}
)
# Files in the other formats are listed as images too, so that decoding rejects them by name.
SUFFIXES = READABLE_SUFFIXES | frozenset(
    {".exr", ".hdr", ".pfm", ".gif", ".jxl", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".tga", ".qoi", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
)
DECODING_ERRORS = (
    OSError, RuntimeError, SyntaxError, ValueError, IndexError, EOFError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip
_LOSSY_NOTE_SUFFIX = "whose compression changes the scores"

_PILLOW_FORMATS = ("PNG", "BMP", "TIFF", "WEBP", "JPEG", "AVIF")
_HEIC_HEADER = re.compile(rb"....ftyp(?:.{4}){0,12}(?:hei[cxms]|hev[cxms])", re.DOTALL)
_UNREADABLE_HEADERS = {
    "an OpenEXR": rb"v/1\x01",
    "a Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "a PFM": rb"P[Ff]\s",
    "a Netpbm": rb"P[1-7]\s",
    "a GIF": rb"GIF8",
    "a JPEG XL": rb"\xff\x0a|....JXL ",
    "a JPEG 2000": rb"\xffO\xffQ|....jP  ",
    "a QOI": rb"qoif",
    "a Photoshop": rb"8BPS",
    "a camera raw": rb"II\*\0....CR|....ftypcrx|FUJIFILM|IIRO|IIRS|IIU\0",
    "a NumPy": rb"\x93NUMPY",
    "a PDF": rb"%PDF",
}
_READABLE_HEADERS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "AVIF or HEIF": rb"....ftyp(avi[fs]|m[is]f1)",
}
_LOSSY_FORMATS = {"JPEG": "JPEG", "MPO": "JPEG", "AVIF": "AVIF", "HEIF": "HEIC"}
_LOSSY_TIFF_COMPRESSIONS = {"jpeg": "JPEG", "tiff_jpeg": "JPEG", "webp": "WebP"}
# For each EXIF orientation: whether to transpose, and then OpenCV's flip code, if any.
_ORIENTATION_STEPS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_TYPES = {3: 2, 4: 6}  # by channel count
_PNG_SUB_FILTER = 1
_MARK_KEY = "relightbench"
_JPEG_MARK_PREFIX = b"relightbench:"
_TOO_LARGE_MESSAGE = "is over the limit of 64 megapixels; save it at the size of the truth"

# MAX_PIXEL_COUNT is lower than the count at which Pillow warns.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's default of 1 MB rejects the colour profiles of printers and scanners.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)


class ImageError(RelightbenchError):
    """A file is not a usable image. The caller prefixes the message with the file's name."""


@dataclass(frozen=True)
class DecodedImage:
    """The pixels of an image file, and its metadata.

    Attributes:
        pixels: H x W x 3 RGB, with the EXIF orientation applied.
        notes: What was unusual about the file.
        orientation: The EXIF orientation, from 1 to 8, that has been applied.
        mark: "synthetic", "private" or both, on files that relightbench rendered or exported.
        alpha: H x W opacity, oriented like `pixels`, or None if the image is opaque.
        icc_profile: The embedded RGB colour profile, if any. It is not applied.
        nonzero: For a 16-bit file, H x W values that are 1 where a colour was non-zero before
            rounding to 8 bits, oriented like `pixels`.
    """

    pixels: Pixels
    notes: tuple[str, ...] = ()
    orientation: int = 1
    mark: str = ""
    alpha: Pixels | None = None
    icc_profile: bytes | None = None
    nonzero: Pixels | None = None


def decode_image(data: bytes) -> DecodedImage:
    """Decode the content of a PNG, BMP, TIFF, WebP, JPEG, AVIF or HEIC file.

    Raises:
        ImageError: `data` is in another format, is damaged, has several frames, has samples other
            than 8-bit or 16-bit integers, or exceeds `MAX_PIXEL_COUNT`.
    """
    if not data:
        raise ImageError("is empty; save it again")
    if format_name := _match_header(data, _UNREADABLE_HEADERS):
        raise ImageError(f"is {format_name} file, which cannot be read; save it as PNG")
    try:
        with _open_image(io.BytesIO(data)) as image:
            _validate_header(image)
            if image.format == "PNG" and (exif := _find_png_chunk(data, b"eXIf")):
                image.info["exif"] = exif  # Pillow sees it only before the pixel data.
            orientation = _read_orientation(image)
            notes = _describe_encoding(image, data)
            mark = _read_mark(image)
            icc_profile = image.info.get("icc_profile")
            samples = _decode_samples(image, data, orientation)
    except Image.DecompressionBombError as error:
        raise ImageError(_TOO_LARGE_MESSAGE) from error
    except UnidentifiedImageError as error:
        raise ImageError(_describe_unidentified(data)) from error
    except DECODING_ERRORS as error:
        raise ImageError(f"is truncated or damaged ({error}); save it again") from error
    pixels, alpha = _split_channels(samples)
    if orientation != 1:
        notes.append("an EXIF orientation, which is applied")
    if alpha is not None:
        notes.append("alpha that is not opaque, which is ignored")
    if samples.ndim == 2 or samples.shape[2] < 3:
        notes.append("grey, scored as equal R, G and B")
    nonzero = _find_nonzero_colours(samples) if samples.dtype == np.uint16 else None
    has_rgb_profile = isinstance(icc_profile, bytes) and icc_profile[16:20] == b"RGB "
    return DecodedImage(
        pixels=orient_pixels(pixels, orientation),
        notes=tuple(notes),
        orientation=orientation,
        mark=mark,
        alpha=None if alpha is None else orient_pixels(alpha, orientation),
        icc_profile=icc_profile if has_rgb_profile else None,
        nonzero=None if nonzero is None else orient_pixels(nonzero, orientation),
    )


def read_image_size(stream: IO[bytes]) -> Size:
    """Return the width and height after EXIF orientation, reading only the header of `stream`."""
    with _open_image(stream) as image:
        is_transposed = _read_orientation(image) >= 5
        # For a TIFF, Pillow has already exchanged the sides.
        return (
            (image.height, image.width) if is_transposed and image.format != "TIFF" else image.size
        )


def _match_header(data: bytes, patterns: dict[str, bytes]) -> str | None:
    matches = (name for name, pattern in patterns.items() if re.match(pattern, data, re.DOTALL))
    return next(matches, None)


def _open_image(stream: IO[bytes]) -> Image.Image:
    is_heic = _HEIC_HEADER.match(stream.read(64))
    stream.seek(0)
    if not is_heic:
        return Image.open(stream, formats=_PILLOW_FORMATS)
    # Registering this class would change how Pillow opens files in the caller's program.
    from pillow_heif import HeifImageFile

    return HeifImageFile(stream)  # type: ignore[no-untyped-call]


def _describe_unidentified(data: bytes) -> str:
    if imagecodecs.tiff_check(data):
        return (
            "is a TIFF that is damaged, has an unknown compression, or whose samples are floats or "
            "otherwise not 8-bit or 16-bit integers; save it as 8-bit PNG"
        )
    if format_name := _match_header(data, _READABLE_HEADERS):
        return f"is truncated or damaged ({format_name} with an unreadable header); save it again"
    return "is not a PNG, BMP, TIFF, WebP, JPEG, AVIF or HEIC image; save it as PNG"


def _validate_header(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise ImageError(_TOO_LARGE_MESSAGE)
    if image.format == "TIFF":
        tags = image.getexif()
        # DNG, NEF and ARW files are TIFFs whose first image is a reduced preview.
        if ExifTags.Base.DNGVersion in tags or tags.get(ExifTags.Base.NewSubfileType) == 1:
            raise ImageError("is a camera raw file, or a TIFF with a preview first; save it as PNG")
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ImageError("holds several pages or frames; save the one to be scored alone")


def _read_orientation(image: Image.Image) -> int:
    # The PNG and AVIF classes override getexif() to decode the whole image first.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _read_mark(image: Image.Image) -> str:
    comment = image.info.get("comment")
    if isinstance(comment, bytes) and comment.startswith(_JPEG_MARK_PREFIX):
        return comment.removeprefix(_JPEG_MARK_PREFIX).decode("latin-1")
    return str(image.info.get(_MARK_KEY, ""))


def _describe_encoding(image: Image.Image, data: bytes) -> list[str]:
    codec = _LOSSY_FORMATS.get(image.format or "")
    if image.format == "TIFF":
        codec = _LOSSY_TIFF_COMPRESSIONS.get(image.info.get("compression", ""))
    elif image.format == "WEBP" and _is_lossy_webp(data):
        codec = "lossy WebP"
    notes = [f"{codec} data, {_LOSSY_NOTE_SUFFIX}"] if codec else []
    if image.mode == "CMYK":
        notes.append("CMYK, converted to RGB without a colour profile")
    return notes


def _is_lossy_webp(data: bytes) -> bool:
    """Return whether the first bitstream chunk is `VP8 ` (lossy) and not `VP8L` (lossless)."""
    offset = 12
    while (name := data[offset : offset + 4]) not in (b"VP8 ", b"VP8L", b""):
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + length + length % 2
    return name == b"VP8 "


def _find_png_chunk(data: bytes, name: bytes) -> bytes | None:
    offset = len(_PNG_SIGNATURE)
    while offset + 8 <= len(data):
        length, chunk_name = struct.unpack_from(">I4s", data, offset)
        if chunk_name == name:
            return data[offset + 8 : offset + 8 + length]
        if chunk_name == b"IEND":
            break
        offset += length + 12
    return None


def _decode_samples(image: Image.Image, data: bytes, orientation: int) -> NDArray[Any]:
    """Return grey or RGB samples in their stored orientation and depth, with any alpha last."""
    samples: NDArray[Any]
    if image.format == "PNG":  # Pillow is slower, and truncates 16-bit colour to its high byte.
        samples = imagecodecs.png_decode(data)
    elif image.format == "TIFF" and "jpeg" not in image.info.get("compression", ""):
        samples = _decode_tiff_samples(image, data)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        samples = np.array(image if image.mode in ("L", "I;16") else image.convert(mode))
        if image.format == "TIFF":  # Pillow orients a TIFF as it loads it.
            samples = orient_pixels(samples, invert_orientation(orientation))
    return samples


def _decode_tiff_samples(image: Image.Image, data: bytes) -> NDArray[Any]:
    tags = image.getexif()
    samples: NDArray[Any] = imagecodecs.tiff_decode(data)
    if image.mode == "P":
        return np.array(image.getpalette(), np.uint8).reshape(-1, 3).take(samples, axis=0)
    if tags.get(ExifTags.Base.PhotometricInterpretation) not in (1, 2):
        raise ImageError("is a TIFF that is neither RGB nor plain grey; save it as an RGB PNG")
    bit_depths = set(np.atleast_1d(tags.get(ExifTags.Base.BitsPerSample, 1)).tolist())
    if samples.dtype == bool:
        return samples.astype(np.uint8) * 255
    if samples.dtype.kind == "u" and bit_depths != {8 * samples.itemsize}:
        raise ImageError(f"is a TIFF with {max(bit_depths)}-bit samples; save it as 8-bit PNG")
    is_planar = samples.ndim == 3 and tags.get(ExifTags.Base.PlanarConfiguration) == 2
    return samples.transpose(1, 2, 0) if is_planar else samples


def _split_channels(samples: NDArray[Any]) -> tuple[Pixels, Pixels | None]:
    """Return 8-bit RGB, and 8-bit alpha unless it is missing or opaque."""
    if samples.dtype == np.uint16:
        samples = ((samples.astype(np.uint32) + 128) // 257).astype(np.uint8)
    elif samples.dtype != np.uint8:
        raise ImageError(f"holds {samples.dtype} samples of unknown range; save it as 8-bit PNG")
    samples = np.ascontiguousarray(np.atleast_3d(samples))
    channel_count = samples.shape[2]
    if channel_count > 4:
        raise ImageError(f"has {channel_count} channels; save it as an RGB PNG")
    alpha = None
    if channel_count in (2, 4):
        channel = np.asarray(cv2.extractChannel(samples, channel_count - 1), np.uint8)
        alpha = channel if channel.min() < 255 else None
    if channel_count < 3:
        samples = samples[..., :1].repeat(3, axis=2)
    elif channel_count == 4:
        samples = cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB)
    return np.asarray(samples, np.uint8), alpha


def _find_nonzero_colours(samples: NDArray[Any]) -> Pixels:
    """Return H x W values that are 1 where a grey or RGB sample is non-zero, ignoring alpha."""
    channels = np.moveaxis(np.atleast_3d(samples), 2, 0)
    combined = channels[0] if len(channels) < 3 else channels[0] | channels[1] | channels[2]
    return np.asarray(combined != 0, np.uint8)


def orient_pixels(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return the stored H x W or H x W x C `pixels` as the EXIF `orientation` displays them."""
    should_transpose, flip_code = _ORIENTATION_STEPS.get(orientation, (False, None))
    if should_transpose:
        pixels = cv2.transpose(pixels)
    return pixels if flip_code is None else cv2.flip(pixels, flip_code)


def invert_orientation(orientation: int) -> int:
    """Return the EXIF orientation that undoes `orientation`."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def extract_mask(decoded: DecodedImage) -> NDArray[np.bool_]:
    """Return an H x W array that is true where `decoded` is non-zero and not fully transparent.

    Raises:
        ImageError: The file has lossy compression.
    """
    if any(note.endswith(_LOSSY_NOTE_SUFFIX) for note in decoded.notes):
        raise ImageError(
            "has lossy compression, which makes pixels outside the mask non-zero; threshold it "
            "and save it as PNG"
        )
    nonzero = _find_nonzero_colours(decoded.pixels) if decoded.nonzero is None else decoded.nonzero
    mask = nonzero.astype(bool)
    if decoded.alpha is not None:
        mask &= decoded.alpha != 0
    return mask


def is_complete_png(data: bytes) -> bool:
    """Return whether `data` starts and ends as a PNG file does."""
    return data.startswith(b"\x89PNG") and b"IEND" in data[-64:]


def encode_png(
    pixels: Pixels, mark: str = "", *, alpha: Pixels | None = None, icc_profile: bytes | None = None
) -> bytes:
    """Return the content of a PNG file.

    Args:
        pixels: H x W x 3 RGB.
        mark: Stored in a text chunk, which `decode_image` returns as `mark`.
        alpha: H x W opacity.
        icc_profile: An RGB colour profile to embed.
    """
    # With libdeflate this takes about half the time of libpng, at a similar file size.
    samples = pixels if alpha is None else np.dstack([pixels, alpha])
    height, width, channel_count = samples.shape
    rows = samples.reshape(height, -1)
    filtered = np.empty((height, 1 + channel_count * width), np.uint8)
    filtered[:, 0] = _PNG_SUB_FILTER
    filtered[:, 1 : 1 + channel_count] = rows[:, :channel_count]
    np.subtract(
        rows[:, channel_count:], rows[:, :-channel_count], out=filtered[:, 1 + channel_count :]
    )
    header = struct.pack(">IIBBxxx", width, height, 8, _PNG_COLOUR_TYPES[channel_count])
    chunks = [b"IHDR" + header]
    if icc_profile:
        chunks.append(b"iCCPICC profile\0\0" + zlib.compress(icc_profile))
    if mark:
        chunks.append(f"tEXt{_MARK_KEY}\0{mark}".encode("latin-1"))
    chunks += [b"IDAT" + imagecodecs.deflate_encode(filtered, level=1), b"IEND"]
    framed = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return b"".join([_PNG_SIGNATURE, *framed])


def encode_jpeg(pixels: Pixels, quality: int, mark: str = "") -> bytes:
    """Return a JPEG file of `pixels` at `quality` (1 to 100), with `mark` in its comment."""
    buffer = io.BytesIO()
    comment = _JPEG_MARK_PREFIX + mark.encode("latin-1") if mark else None
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality, comment=comment)
    return buffer.getvalue()


def resize_bicubic(pixels: Pixels, size: Size) -> Pixels:
    """Resize `pixels` to `size` (width, height) with OpenCV's `INTER_CUBIC`."""
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC), np.uint8)


def shrink_to_fit(pixels: Pixels, longest_side: int) -> Pixels:
    """Downsample `pixels` by area averaging, if needed, so that no side exceeds `longest_side`."""
    return scale_image(pixels, min(1, longest_side / max(pixels.shape[:2])))


def scale_image(pixels: Pixels, scale: float) -> Pixels:
    """Resize both sides of `pixels` by the factor `scale`, by area averaging."""
    if scale == 1:
        return pixels
    width, height = (max(1, round(side * scale)) for side in get_image_size(pixels))
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def get_image_size(pixels: Pixels) -> Size:
    """Return the width and height of `pixels`."""
    return pixels.shape[1], pixels.shape[0]


def hash_pixels(pixels: Pixels) -> str:
    """Return the SHA-256 of the shape and values of `pixels`."""
    return hash_bytes(repr(pixels.shape).encode(), np.ascontiguousarray(pixels).data)
