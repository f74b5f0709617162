"""Run the installed `relightbench` command in the current directory, as a new user would."""

import csv
import json
import subprocess
import sys
from pathlib import Path

TOLERANCE = 1e-5


def run_command(*arguments: object) -> str:
    """Return the standard output. Exit on a failure or on a nanobind leak report."""
    command = ["relightbench", *map(str, arguments)]
    print("$", *command, flush=True)
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode or "nanobind" in process.stderr:
        sys.exit(f"exit status {process.returncode}\n{process.stdout}{process.stderr}")
    return process.stdout


def evaluate_track_1(*arguments: object) -> list[dict[str, float]]:
    """Return the per-image scores of one submission."""
    (result,) = json.loads(run_command("evaluate", "--track", 1, "--format", "json", *arguments))
    return result["items"]


def check_real_scores(real_directory: Path, alexnet_weights: Path) -> None:
    """Compare with the scores that scikit-image and the `lpips` package gave."""
    items = evaluate_track_1(
        real_directory / "input",
        f"--truth={real_directory / 'truth'}",
        f"--lpips-weights={alexnet_weights}",
    )
    with (real_directory / "expected.csv").open() as file:
        expected_items = list(csv.DictReader(file))
    for item, expected in zip(items, expected_items, strict=True):
        for metric in ("psnr", "ssim", "lpips"):
            if not abs(item[metric] - float(expected[metric])) <= TOLERANCE:
                sys.exit(f"{item['name']}: {metric} is {item[metric]}, not {expected[metric]}")


def check_downloaded_lpips(data_root: Path) -> None:
    """Score rendered scenes with LPIPS-VGG, whose weights come from Hugging Face."""
    predictions = data_root / "track1" / "validation"
    items = evaluate_track_1(predictions, "--data", data_root, "--lpips-net", "vgg")
    if not items or not all(0 < item["lpips"] < 1 for item in items):
        sys.exit(f"expected LPIPS between 0 and 1, got {items}")


def main() -> None:
    shared_directory = Path(sys.argv[1])
    data_root = Path("scenes")
    run_command("data", "render", data_root, "--scenes", 10, "--size", 64)
    alexnet_weights = shared_directory / "weights" / "alexnet-features.pth"
    if alexnet_weights.exists():
        check_real_scores(shared_directory / "real", alexnet_weights)
    else:
        check_downloaded_lpips(data_root)
    common_options = ["--data", data_root, "--metrics", "psnr,ssim"]
    run_command("run", "gain-field", "--track", 1, *common_options)
    run_command("train-baseline", "unet", "--preset", "quick", "--steps", 2, *common_options)
    print("The installed wheel works.")


if __name__ == "__main__":
    main()
