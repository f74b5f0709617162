"""WSRD+, the data of the NTIRE shadow removal challenges since 2024."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from relightbench.benchmarks.drive import FILE_URL, DriveData
from relightbench.data.benchmark import RELIGHT, Benchmark
from relightbench.data.cases import Split


class _WsrdData(DriveData):
    """An input and its ground truth have the same name, in two directories."""

    links: ClassVar = {
        "validation": {
            "inputs": FILE_URL.format("1l2aertz2qKVLUkP-egwiCBcyf_5GWnav"),
            "truths": FILE_URL.format("1a8JVs_zVQSdmxeDYJnqeEyynd9wV6n5D"),
        },
        "train": {
            "inputs": FILE_URL.format("1n9l3UyQw6HjCXqycvHAfl4T-jsJpPHeJ"),
            "truths": FILE_URL.format("1DZEMIJ8PIxmZww8iAqlcvlKWyfssNQRO"),
        },
    }
    expected_counts: ClassVar = {"validation": 100, "train": 1000}

    def group_scenes(self, split: Split) -> Split:
        """Count each pair as a scene of its own: directories are only parts of a download."""
        return replace(split, cases=tuple(replace(case, scene=None) for case in split.cases))


WSRD_PLUS = Benchmark(
    "wsrd-plus",
    RELIGHT,
    splits=("validation", "train", "test"),
    ranked_by="psnr",
    private_splits=("test",),
    protocol="wsrd-1",
    title="WSRD+",
    citation="Vasluianu et al., WSRD, 2023 (github.com/fvasluianu97/WSRD-DNSR)",
    published=Path(__file__).with_name("published.csv"),
    data_class=_WsrdData,
)
