"""The built-in callbacks: the progress bar, TensorBoard, and the run's log, curves and examples."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from relightbench.data.benchmark import Task
from relightbench.data.cases import Case, Split
from relightbench.data.scenes import Scenes
from relightbench.errors import RelightbenchError
from relightbench.io import storage
from relightbench.runner.inference.plots import WATCHED_PREFIX, draw_examples, draw_losses
from relightbench.runner.inference.predictor import Predictor
from relightbench.runner.training.trainer import Callback, LogRow, Trainer
from relightbench.scoring.evaluation import require_valid_result, score_submissions
from relightbench.scoring.options import ScoringOptions
from relightbench.scoring.results import Result

LOG_INTERVAL_SECONDS = 5
PLOT_INTERVAL_SECONDS = 30
_EXAMPLE_COUNT = 4


class ProgressCallback(Callback):
    """Advances `bar`, a tqdm bar over the steps of all stages."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def on_step_end(self, trainer: Trainer) -> None:
        loss = f", loss {trainer.latest_loss:.4g}" if math.isfinite(trainer.latest_loss) else ""
        self._bar.set_postfix_str(trainer.stage.name + loss, refresh=False)
        self._bar.update(trainer.count_completed_steps() - self._bar.n)

    def on_train_end(self, trainer: Trainer) -> None:
        self._bar.update(self._bar.total - self._bar.n)


class TensorBoardCallback(Callback):
    """Copies every log row to `tensorboard/` in `directory`."""

    def __init__(self, directory: Path) -> None:
        from lightning_fabric.loggers import TensorBoardLogger

        try:
            self._logger = TensorBoardLogger(directory, "tensorboard", "", default_hp_metric=False)
        except ModuleNotFoundError as error:
            raise RelightbenchError(
                "--log tensorboard needs that package; run `pip install tensorboard`"
            ) from error

    def on_log(self, trainer: Trainer, row: LogRow) -> None:
        self._logger.log_metrics({f"{row['stage']}/{row['term']}": row["value"]}, row["step"])

    def on_train_end(self, trainer: Trainer) -> None:
        self._logger.finalize("success")


def _create_cases(scenes: Scenes, task: Task) -> Split:
    """Return one case for each scene, so that monitoring reads nothing of the scored split."""
    cases = []
    names = list(scenes)
    lights = scenes.lights
    for index, name in enumerate(names):
        scene = scenes[name]
        source = scenes.lighting.source
        target = scenes.lighting.target
        guide = scene.get("guide")
        if not task.has_fixed_target and not scenes.is_paired:
            source, target = (lights[(7 * index + offset) % len(lights)] for offset in (0, 11))
            guide = scenes[names[index - 1]][target]
        if task.estimates_light:
            cases.append(Case(str(index), input=scene[source], light=source))
            continue
        cases.append(
            Case(
                str(index),
                truth=scene[target],
                input=scene[source],
                guide=guide,
                light=target,
                source_light=source,
                depth=scenes.depths.get(name),
            )
        )
    return Split("training scenes", tuple(cases))


class MonitorCallback(Callback):
    """Keeps `log.csv`, `losses.png` and `examples.png` current.

    Args:
        options: The run's scoring options.
        scenes: The scenes to predict: held-out ones if `score_interval` is set.
        score_interval: The steps between two scorings of `scenes`; 0 never scores.
    """

    def __init__(self, options: ScoringOptions, scenes: Scenes, score_interval: int) -> None:
        self._options = replace(options, progress=False, diagnostics=False, match=None)
        self._score_interval = score_interval
        if not score_interval:
            scenes = scenes.exclude_scenes(list(scenes)[_EXAMPLE_COUNT:])
        self._split = _create_cases(scenes, options.benchmark.task)
        self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
        self._next_plot_time = time.monotonic() + PLOT_INTERVAL_SECONDS

    def on_step_end(self, trainer: Trainer) -> None:
        if self._score_interval and trainer.state.step % self._score_interval == 0:
            result = self._predict_scenes(trainer)
            for metric, value in (result.scores if result else {}).items():
                trainer.log_value(WATCHED_PREFIX + metric, value)
        start = time.monotonic()
        if trainer.state.log and start > self._next_log_time:
            trainer.write_log()
            self._next_log_time = start + LOG_INTERVAL_SECONDS
        if trainer.state.log and start > self._next_plot_time:
            draw_losses(trainer.state.log, trainer.directory.losses_path)
            if not self._score_interval:
                self._predict_scenes(trainer)
            # Limit plotting to 2% of wall time.
            duration = time.monotonic() - start
            self._next_plot_time = start + max(PLOT_INTERVAL_SECONDS, 50 * duration)

    def on_train_end(self, trainer: Trainer) -> None:
        draw_losses(trainer.state.log, trainer.directory.losses_path)

    def _predict_scenes(self, trainer: Trainer) -> Result | None:
        """Redraw the examples, and return the result if the scenes are held out."""
        modes = {module: module.training for module in trainer.baseline.modules()}
        result = None
        with (
            suppress(RelightbenchError),  # Early in training, the output may not be finite.
            trainer.use_averaged_weights(),
            storage.reserve_temporary_path(trainer.directory.path) as predictions,
        ):
            predictor = Predictor(trainer.baseline, trainer.fabric.device, keeps_memory_format=True)
            predictor.write_predictions(self._split.cases, predictions, timed=False)
            if self._options.benchmark.task.makes_images:
                subset = "held-out" if self._score_interval else "training"
                title = f"While training, on {subset} scenes"
                destination = trainer.directory.examples_path
                draw_examples(title, self._split, predictions, destination, private=False)
            if self._score_interval:
                (scored,) = score_submissions(self._split, [predictions], self._options)
                result = require_valid_result(scored)
        for module, mode in modes.items():
            module.training = mode
        return result
