"""The AIM 2020 challenge on VIDIT."""

from functools import partial
from pathlib import Path

from relightbench.benchmarks.vidit.lights import parse_labelled_name
from relightbench.benchmarks.vidit.tracks import create_track
from relightbench.data.benchmark import ESTIMATE, GUIDED, RELIGHT
from relightbench.data.truth import select_image_files
from relightbench.io.files import open_files

_create_aim_track = partial(
    create_track,
    citation="El Helou et al., AIM 2020: Scene Relighting and Illumination Estimation Challenge",
    published=Path(__file__).with_name("vidit") / "aim2020.csv",
)

TRACK_1 = _create_aim_track("aim2020-1", RELIGHT, 1024, title="AIM 2020 track 1", track=1)
TRACK_2 = _create_aim_track("aim2020-2", ESTIMATE, 1024, title="AIM 2020 track 2", track=2)
TRACK_3 = _create_aim_track("aim2020-3", GUIDED, 512, title="AIM 2020 track 3", track=3)


def infer_track(truth: Path) -> int:
    """Return the track of the ground truth at `truth`, judging by the names of its files."""
    with open_files(truth) as files:
        stems = [file.stem for file in select_image_files(files)]
    if not stems or parse_labelled_name(stems[0]):
        return ESTIMATE.number
    return GUIDED.number if stems[0].lower().startswith("pair") else RELIGHT.number
