"""CL3AN (Vasluianu et al., 2025): from coloured lights to even light, at 24 megapixels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import cv2
import numpy as np

from relightbench.benchmarks.drive import FOLDER_URL, DriveData, Member
from relightbench.data.benchmark import RELIGHT, Benchmark
from relightbench.data.cases import ImageTransform
from relightbench.io import images
from relightbench.io.files import File

SIZE = 1440, 1080
_INPUT_DIRECTORIES = ("IN_CR", "IN_SH")  # coloured lights, and white lights


def _resize_image(decoded: images.DecodedImage) -> images.Pixels:
    return np.asarray(cv2.resize(decoded.pixels, SIZE, interpolation=cv2.INTER_LANCZOS4), np.uint8)


def _get_input_directory(member: Member) -> str:
    names = (name.upper() for name in reversed(member.directories))
    return next((name for name in names if name in _INPUT_DIRECTORIES), "")


class _Cl3anData(DriveData):
    """Scene k has the ground truth `GT/<k>_GT.png`, and inputs such as `IN_CR/<k>/<k>_1_IN.png`."""

    links: ClassVar = {
        "test": {"folder": FOLDER_URL.format("1CKVX9z09lD4W5jxlEqWVe4eRz3-qCxhF")},
        "train": {"folder": FOLDER_URL.format("1QCV2Cfc1XpXw8XOoQR533OV1y1R0a7fz")},
    }
    expected_counts: ClassVar = {"test": 431}

    def identify_member(self, member: Member) -> Member:
        if match := re.fullmatch(r"([^_]+)_GT", member.name, re.IGNORECASE):
            return replace(member, role="truth", name=match[1], scene=match[1])
        name = re.sub(r"(?i)_IN$", "", member.name)
        # The authors test on the files that end in _IN, and train on whole directories.
        if name == member.name and (member.split == "test" or not _get_input_directory(member)):
            return replace(member, role="")
        scene = name.partition("_")[0]
        parent = member.directories[-1]
        if member.split != "test" and parent.isdigit() and parent != scene:
            scene = parent
            name = f"{scene}_{name}"
        return replace(member, role="input", name=name, scene=scene)

    def _identify_files(
        self, files: Sequence[File], root_name: str, split: str = "", role: str = ""
    ) -> list[Member]:
        """Where IN_CR and IN_SH of a split use the same names, start its names with those."""
        members = super()._identify_files(files, root_name, split, role)
        inputs = {
            (member.split, member.name, _get_input_directory(member))
            for member in members
            if member.role == "input"
        }
        counts = Counter(key[:2] for key in inputs)
        ambiguous_splits = {key[0] for key, count in counts.items() if count > 1}
        return [
            replace(member, name=f"{_get_input_directory(member)}/{member.name}".lstrip("/"))
            if member.role == "input" and member.split in ambiguous_splits
            else member
            for member in members
        ]

    def is_shared(self, member: Member) -> bool:
        """The authors' script also reads `CL3AN/GT`."""
        names = [name.upper() for name in member.directories[-2:]]
        return member.role == "truth" and not member.split and names == ["CL3AN", "GT"]

    def get_import_directory(self, member: Member) -> str:
        parts = ["GT"] if member.role == "truth" else [_get_input_directory(member), member.scene]
        return "/".join(re.sub(r"\W", "_", part) for part in (member.split, *parts) if part)


CL3AN = Benchmark(
    "cl3an",
    RELIGHT,
    splits=("test", "validation", "train"),
    ranked_by="psnr",
    size=SIZE,
    protocol="rln2-1",
    title="CL3AN",
    citation="Vasluianu et al., ICCV 2025 (github.com/fvasluianu97/RLN2)",
    data_class=_Cl3anData,
    transform=ImageTransform("lanczos-1440x1080", _resize_image, is_cached=True),
)
