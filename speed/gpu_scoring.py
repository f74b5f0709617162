"""Times scoring on a GPU against the batched peer and our own CPU path, as whole processes."""

import json
import shutil
from pathlib import Path

from relightbench.metrics.registry import IMAGE_METRICS
from speed.pairs import export_role, write_multi_illumination_scenes, write_pairs
from speed.processes import Timing
from speed.scoring import (
    TOLERANCE,
    Pair,
    Workload,
    compute_gaps,
    list_pairs,
    parse_items,
    print_row,
)

_TRIAL_CASE_COUNT = 16


def _format_gaps(gaps: dict[str, float]) -> str:
    return ", ".join(f"{name} {gap:.0e}" for name, gap in gaps.items())


def _format_timing(timing: Timing) -> str:
    return f"{timing} ({timing.cpu_seconds:.0f} CPU s)"


def _compare_devices(
    name: str, workload: Workload, arguments: list[object], devices: list[str]
) -> tuple[dict[str, Timing], float]:
    """Print a row for each of `devices`. Return the timings, and the first one's largest gap."""
    timings = {}
    for device in dict.fromkeys(devices):
        timings[device] = workload.time_evaluate(*arguments, device=device)
        print_row([f"{name}, --device {device}", _format_timing(timings[device])])
    gaps = compute_gaps(parse_items(timings["cpu"]), parse_items(timings[devices[0]]))
    print(f"  {devices[0]} differs from cpu by: {_format_gaps(gaps)}", flush=True)
    if "auto" in timings:
        best_seconds = min(timings[device].seconds for device in (devices[0], "cpu"))
        ratio = timings["auto"].seconds / best_seconds
        print(f"  auto takes {ratio:.2f} times as long as the faster device", flush=True)
    return timings, max(gaps.values())


def _compare_peer(
    name: str, peer: Timing, timings: dict[str, Timing], first_submission: list[Pair]
) -> None:
    record = json.loads(peer.output)
    print_row([f"{name}, batched peer", _format_timing(peer), f"loop {record['seconds']:.2f} s"])
    ratios = (f"{device} {peer.seconds / ours.seconds:.2f}x" for device, ours in timings.items())
    print(f"  speed against the peer: {', '.join(ratios)}")
    items = {case_name: record["items"][case_name] for case_name, _, _ in first_submission}
    # These gaps are larger: torchmetrics' SSIM includes mirrored borders, and TF32 alters LPIPS.
    gaps = compute_gaps(items, parse_items(timings["cpu"]))
    print(f"  the peer differs from cpu by: {_format_gaps(gaps)}", flush=True)


def _time_submissions(directory: Path, workload: Workload, device: str) -> list[float]:
    count = workload.scale_count(45)
    truth, submissions = write_pairs(
        directory, workload.pairs_directory, count, 1024, workload.scale_count(20)
    )
    options = ["--track", 1, "--truth", truth]
    first_call = workload.time_first_call(submissions[0], *options)
    print_row(["First call ever, --device cpu", _format_timing(first_call)])
    devices = [device, "cpu", "auto"]
    _, small_gap = _compare_devices(
        f"1 submission of {count} at 1024", workload, [submissions[0], *options], devices
    )
    name = f"{len(submissions)} submissions of {count} at 1024"
    timings, large_gap = _compare_devices(name, workload, [*submissions, *options], devices)
    pairs = list_pairs(submissions[0], truth)
    other_pairs = [
        (f"{submission.name}/{case_name}", prediction_path, truth_path)
        for submission in submissions[1:]
        for case_name, prediction_path, truth_path in list_pairs(submission, truth)
    ]
    peer = workload.time_peer([*pairs, *other_pairs], device=device)
    _compare_peer(name, peer, timings, pairs)
    shutil.rmtree(directory)
    return [small_gap, large_gap]


def _time_multi_illumination(directory: Path, workload: Workload, device: str) -> float:
    """The peer reads truths that are already resized, while we resize the JPEG files."""
    benchmark = "multi-illumination"
    if workload.scale >= 1:
        data = write_multi_illumination_scenes(directory / "data", workload.pairs_directory)
        submission = export_role(data, benchmark, "input", directory / "entry")
        truth = export_role(data, benchmark, "truth", directory / "truth")
        options = ["--data", data]
    else:  # The protocol's cases are fixed, so a trial uses a directory of truths.
        truth, (submission,) = write_pairs(
            directory, workload.pairs_directory, _TRIAL_CASE_COUNT, 256
        )
        options = ["--truth", truth]
    pairs = list_pairs(submission, truth)
    name = f"{len(pairs)} cases at 256"
    arguments = [submission, "--benchmark", benchmark, *options]
    timings, gap = _compare_devices(name, workload, arguments, [device, "cpu"])
    _compare_peer(name, workload.time_peer(pairs, benchmark, device), timings, pairs)
    return gap


def _compare_every_metric(directory: Path, workload: Workload, device: str) -> float:
    truth, (submission,) = write_pairs(directory, workload.pairs_directory, 4, 256)
    names = ",".join(name for name in IMAGE_METRICS if name != "dists")  # It needs a download.
    arguments = [submission, "--benchmark", "pairs", "--truth", truth, "--metrics", names]
    return _compare_devices("Every metric, 4 pairs at 256", workload, arguments, [device, "cpu"])[1]


def time_gpu_scoring(directory: Path, workload: Workload, device: str) -> None:
    """Print each job's time on `device`, on the CPU, with `auto` and with the batched peer."""
    gaps = _time_submissions(directory / "submissions", workload, device)
    gaps.append(_time_multi_illumination(directory / "multi-illumination", workload, device))
    gaps.append(_compare_every_metric(directory / "metrics", workload, device))
    if not max(gaps) <= TOLERANCE:
        raise SystemExit(f"the scores on {device} differ from the CPU's by up to {max(gaps)}")
