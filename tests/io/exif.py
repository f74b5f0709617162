"""EXIF blocks for test images."""

from PIL import ExifTags, Image


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif
