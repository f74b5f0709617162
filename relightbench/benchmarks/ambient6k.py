"""AMBIENT6K (Vasluianu et al., 2024): from directional white lights to even light."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from relightbench.benchmarks.drive import FOLDER_URL, DriveData, Member
from relightbench.data.benchmark import RELIGHT, Benchmark
from relightbench.data.cases import Case, Split
from relightbench.data.overlap import compute_pixel_hashes

_ROLES = {"in": "input", "gt": "truth"}


class _Ambient6kData(DriveData):
    """Files are named `<n>_in.png` and `<n>_gt.png`, with n counted from 0 in each split."""

    links: ClassVar = {
        "test": {
            "inputs": FOLDER_URL.format("14FFLoIcrFI6Rnykb3-UWJL08dF86qfNO"),
            "truths": FOLDER_URL.format("1AfEYAJZAh-yiV61Cs1fnxlbu4psZLBvc"),
        },
        "train": {
            "inputs": FOLDER_URL.format("13O-ssekl9IrylQW9G9Bi-DMgHAtUbA2g"),
            "truths": FOLDER_URL.format("1nl3MtA33Ze0rNj57rDFkXBIkGaNi5bFD"),
        },
    }
    expected_counts: ClassVar = {"test": 500}

    def identify_member(self, member: Member) -> Member:
        if match := re.fullmatch(r"(\d{1,6})_(in|gt)", member.name.lower()):
            return replace(member, name=match[1], role=_ROLES[match[2]])
        # An export names both images `<n>.png`, in directories that state their role.
        return member if re.fullmatch(r"\d{1,6}", member.name) else replace(member, role="")

    def list_absent_names(self, names: Sequence[str]) -> list[str]:
        numbers = set(map(int, names))
        return [str(number) for number in range(max(numbers)) if number not in numbers]

    def group_scenes(self, split: Split) -> Split:
        """Make the cases with equal ground truth one scene, named after the first of them."""
        hashes = compute_pixel_hashes(filter(None, (case.truth for case in split.cases)))
        first_cases: dict[frozenset[str], Case] = {}
        cases = []
        for case in split.cases:
            key = hashes[case.truth] if case.truth else None
            first = first_cases.setdefault(key, case) if key else case
            # Sharing one picture lets scoring prepare that ground truth once.
            cases.append(replace(case, truth=first.truth, scene=first.name))
        return replace(split, cases=tuple(cases))


AMBIENT6K = Benchmark(
    "ambient6k",
    RELIGHT,
    ranked_by="psnr",
    protocol="ifblend-1",
    title="AMBIENT6K",
    citation="Vasluianu et al., Towards Image Ambient Lighting Normalization, ECCV 2024",
    data_class=_Ambient6kData,
)
