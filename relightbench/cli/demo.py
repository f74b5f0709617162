"""`demo`: the whole toolkit on a small set of rendered scenes."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import relightbench
from relightbench.cli import options

if TYPE_CHECKING:
    from relightbench.ranking.types import Leaderboard
    from relightbench.scoring.options import ScoringKeywords

SCENE_COUNT = 36
VALIDATION_COUNT = 6
IMAGE_SIZE = 256
TRAINING_BUDGET = "40s"
FIGURE_NAME = "figure.png"
REPORT_NAME = "report.html"


@click.command()
@click.argument("directory", type=options.PATH, default="relightbench-demo")
def demo(directory: Path) -> None:
    """Render scenes, and rank the shipped model beside a freshly trained U-Net."""
    from relightbench.report.formats import format_leaderboard_text

    click.echo(format_leaderboard_text(run_demo(directory)))
    click.echo(f"\nThe images are in {directory / FIGURE_NAME} and {directory / REPORT_NAME}.")


def run_demo(directory: Path) -> "Leaderboard":
    """Render, train, rank and draw in `directory`, and return the leaderboard."""
    scoring = _select_metrics()
    root = relightbench.render(
        directory / "scenes",
        scenes=SCENE_COUNT,
        validation=VALIDATION_COUNT,
        size=IMAGE_SIZE,
        progress=True,
    )
    scoring |= {"data": root.path, "track": 1}
    runs = directory / "runs" / scoring.get("lpips_net", "without-lpips")
    click.echo("Relighting with the shipped gain-field model, then training a U-Net.", err=True)
    relightbench.run("gain-field", out=runs / "gain-field", **scoring)
    scoring["progress"] = True
    relightbench.train_baseline(
        "unet", preset="quick", budget=TRAINING_BUDGET, name="unet", out=runs / "unet", **scoring
    )
    scoring["progress"] = False
    entries = {
        f"U-Net, trained for {TRAINING_BUDGET}": runs / "unet",
        "gain-field, as shipped": runs / "gain-field",
    }
    relightbench.figure(entries, items=3, out=directory / FIGURE_NAME, **scoring)
    return relightbench.leaderboard(
        [runs], out=directory, report=directory / REPORT_NAME, **scoring
    )


def _select_metrics() -> "ScoringKeywords":
    """Return the options for the first LPIPS network whose weights are available, if any.

    No other command falls back to another network. The signature shows which one was used.
    """
    from relightbench.metrics.lpips.weights import WeightsError, load_lpips_weights

    for network, fallback in (("alex", "with LPIPS-VGG"), ("vgg", "without LPIPS")):
        try:
            load_lpips_weights(network, progress=True)
        except WeightsError as error:
            click.echo(f"{str(error).splitlines()[0]}\nThe demo continues {fallback}.", err=True)
        else:
            return {"lpips_net": network}
    return {"metrics": "psnr,ssim"}
