"""Times each built-in benchmark against the usual script, for one submission and for ten."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import relightbench
from relightbench.io.files import TIMESTAMP_RESOLUTION_SECONDS
from relightbench.io.images import Size, encode_png
from relightbench.io.storage import write_file
from relightbench.utils.parallel import map_in_threads
from speed.pairs import (
    derive_pair,
    export_role,
    load_source_pairs,
    write_multi_illumination_scenes,
    write_pairs,
)
from speed.scoring import Pair, Workload, list_pairs, print_comparison, print_row

_PEER_MEGAPIXELS = 20  # The peer scores about this much, and its time is scaled from that.
_CL3AN_SCENE_COUNT = 10

# It writes a data root and a submission, and returns the cases.
Writer = Callable[[Path, Path, Workload], list[Pair]]


def _link_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.link(source, destination)


def _write_paired_set(
    submission: Path, workload: Workload, size: Size, paths: dict[str, tuple[Path, Path]]
) -> list[Pair]:
    """Write a distinct input and truth at each name's `paths`, and the input as its prediction."""
    source_pairs = load_source_pairs(workload.pairs_directory, size)

    def write_case(task: tuple[int, str]) -> Pair:
        index, name = task
        input_path, truth_path = paths[name]
        source, truth = map(encode_png, derive_pair(source_pairs, index))
        write_file(truth_path, truth)
        write_file(input_path, source)
        write_file(submission / f"{name}.png", source)
        return name, submission / f"{name}.png", truth_path

    return map_in_threads(write_case, list(enumerate(paths)))


def _write_ambient6k(data: Path, submission: Path, workload: Workload) -> list[Pair]:
    paths = {
        str(number): (data / f"Test/{number}_in.png", data / f"Test/{number}_gt.png")
        for number in range(workload.scale_count(500))
    }
    return _write_paired_set(submission, workload, (1280, 960), paths)


def _write_wsrd_plus(data: Path, submission: Path, workload: Workload) -> list[Pair]:
    paths = {
        name: (data / f"validation/input/{name}.png", data / f"validation/gt/{name}.png")
        for name in (f"{number:04d}" for number in range(workload.scale_count(100)))
    }
    return _write_paired_set(submission, workload, (1920, 1440), paths)


def _write_cl3an(data: Path, submission: Path, workload: Workload) -> list[Pair]:
    """Scoring reads no input, so every input is a link to one 24-megapixel file."""
    large_pairs = load_source_pairs(workload.pairs_directory, (6000, 4000))
    source_pairs = load_source_pairs(workload.pairs_directory, (1440, 1080))
    scene_count = workload.scale_count(_CL3AN_SCENE_COUNT)
    for scene in range(scene_count):
        truth = derive_pair(large_pairs, scene)[1]
        write_file(data / f"Testing/GT/{scene}_GT.png", encode_png(truth))
    write_file(shared_input := data.with_name("input.png"), encode_png(large_pairs[0][0]))

    def write_case(index: int) -> Pair:
        number, scene = divmod(index, scene_count)
        name = f"{scene}_{number}"
        _link_file(shared_input, data / f"Testing/IN_CR/{scene}/{name}_IN.png")
        write_file(submission / f"{name}.png", encode_png(derive_pair(source_pairs, index)[0]))
        return name, submission / f"{name}.png", data / f"Testing/GT/{scene}_GT.png"

    pairs = map_in_threads(write_case, range(workload.scale_count(431)))
    time.sleep(TIMESTAMP_RESOLUTION_SECONDS)  # Newer files are not cached.
    return pairs


def _write_multi_illumination(data: Path, submission: Path, workload: Workload) -> list[Pair]:
    """The peer reads truths that are already resized."""
    write_multi_illumination_scenes(data, workload.pairs_directory)
    export_role(data, "multi-illumination", "input", submission)
    truth = export_role(data, "multi-illumination", "truth", data.with_name("truth"))
    return list_pairs(submission, truth)


def _write_in_scene(data: Path, submission: Path, workload: Workload) -> list[Pair]:
    benchmark = "multi-illumination-in-scene"
    write_multi_illumination_scenes(data, workload.pairs_directory)
    export_role(data, benchmark, "input", submission)
    cases = relightbench.DataRoot(data).split(benchmark=benchmark).cases
    return [
        (case.name, submission / f"{case.name}.png", case.truth.file.disk_path)
        for case in cases
        if case.truth
    ]


# Each benchmark's writer, and the megapixels of one prediction.
BENCHMARKS: dict[str, tuple[Writer, float]] = {
    "ambient6k": (_write_ambient6k, 1.2),
    "cl3an": (_write_cl3an, 1.6),
    "wsrd-plus": (_write_wsrd_plus, 2.8),
    "multi-illumination-in-scene": (_write_in_scene, 0.37),
    "multi-illumination": (_write_multi_illumination, 0.07),
}


def _time_benchmark(directory: Path, workload: Workload, name: str, submission_count: int) -> None:
    write_set, megapixels = BENCHMARKS[name]
    submissions = [directory / f"entry{number}" for number in range(submission_count)]
    pairs = write_set(directory / "data", submissions[0], workload)
    peer_count = workload.scale_count(round(_PEER_MEGAPIXELS / megapixels))
    peer = workload.time_peer(pairs[:peer_count], name)
    options = ["--benchmark", name, "--data", directory / "data"]
    if name == "cl3an":
        first_pass = workload.time_evaluate(submissions[0], *options)
        print_comparison(f"{name}, {len(pairs)} cases, first pass", peer, first_pass, len(pairs))
    ours = workload.time_evaluate(submissions[0], *options)
    print_comparison(f"{name}, {len(pairs)} cases", peer, ours, len(pairs))
    if submission_count > 1:
        # `evaluate` keeps no scores, so linked files cost as much as distinct ones.
        for submission in submissions[1:]:
            shutil.copytree(submissions[0], submission, copy_function=os.link)
        ours = workload.time_evaluate(*submissions, *options)
        label = f"{name}, {submission_count} submissions"
        print_comparison(label, peer, ours, submission_count * len(pairs))
    shutil.rmtree(directory)


def time_benchmarks(
    directory: Path, workload: Workload, names: tuple[str, ...], submission_count: int
) -> None:
    """Print rows for one and for `submission_count` submissions to each of `names`, or to all."""
    print_row(["Benchmark", "Peer", "relightbench", "Ratio"])
    # This also compiles the kernels for the rows that follow.
    truth, (submission,) = write_pairs(directory / "photograph", workload.pairs_directory, 1, 4900)
    first_call = workload.time_first_call(submission, "--benchmark", "pairs", "--truth", truth)
    print_row(["One pair of 24 megapixels, as a first call", "", str(first_call)])
    for name in names or BENCHMARKS:
        _time_benchmark(directory / name, workload, name, submission_count)
    print(flush=True)
