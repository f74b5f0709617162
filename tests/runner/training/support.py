"""Callbacks and file readers that the training tests share."""

import csv
import signal

from relightbench.runner.training.trainer import Callback


class StepHook(Callback):
    """Calls `function(trainer, batch)` before every step."""

    def __init__(self, function):
        self.function = function

    def on_step_start(self, trainer, batch):
        self.function(trainer, batch)


class Interrupt(Callback):
    """Sends Ctrl-C during the step `step_index` of any stage."""

    def __init__(self, step_index):
        self.step_index = step_index

    def on_step_start(self, trainer, batch):
        if trainer.state.step == self.step_index:
            signal.raise_signal(signal.SIGINT)


class StepCounter(Callback):
    def __init__(self):
        self.step_count = 0

    def on_step_end(self, trainer):
        self.step_count += 1


def read_weights(directory):
    return (directory / "weights.safetensors").read_bytes()


def read_log(directory):
    return list(csv.DictReader((directory / "log.csv").read_text().splitlines()))
