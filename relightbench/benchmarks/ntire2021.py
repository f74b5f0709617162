"""The NTIRE 2021 challenge: VIDIT with depth."""

from functools import partial
from pathlib import Path

from relightbench.benchmarks.vidit.tracks import create_track
from relightbench.data.benchmark import GUIDED, RELIGHT

_create_ntire_track = partial(
    create_track,
    has_depth=True,
    citation="El Helou et al., NTIRE 2021 Depth Guided Image Relighting Challenge",
    published=Path(__file__).with_name("vidit") / "ntire2021.csv",
)

TRACK_1 = _create_ntire_track("ntire2021-1", RELIGHT, 1024, title="NTIRE 2021 track 1")
TRACK_2 = _create_ntire_track("ntire2021-2", GUIDED, 1024, title="NTIRE 2021 track 2")
