"""Methods for the training tests."""

import itertools
import os
import signal
from typing import ClassVar

import torch
from torch import nn

from relightbench.runner.api import EarlyStopping, Relighter, Settings, Stage, Update
from relightbench.runner.samples import Pairs
from relightbench.runner.training.trainer import Trainer
from relightbench_baselines.common.gan import Discriminator, create_adversarial_updates
from relightbench_baselines.unet import UNet


class Faulty(UNet):
    """A GAN stage, then one in whose third loss call the variable FAULT injects a fault."""

    def stages(self, data):
        (supervised,) = super().stages(data)
        call_counter = itertools.count(1)
        if os.environ.get("FAULT") == "kill":
            Trainer.next_checkpoint_time = property(lambda _: 0, lambda *_: None)  # always due

        def compute_loss(batch, memo):
            fault = os.environ.get("FAULT") if next(call_counter) == 3 else None
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "stop" and torch.distributed.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            if fault == "die" and torch.distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if fault and fault.isdigit():
                signal.raise_signal(int(fault))
            factor = torch.nan if fault == "nan" else 1
            return {"l1": factor * supervised.updates[0].loss(batch, memo)["l1"]}

        generator = nn.Sequential(self.encoder, self.decoder)
        gan = create_adversarial_updates(generator, [Discriminator(4)], 10, self.adam())
        return [
            self.stage("gan", supervised.samples, *gan),
            self.stage(
                "decoder",
                supervised.samples,
                Update("net", (self.decoder,), compute_loss, self.adam()),
            ),
        ]


class Linear(Relighter):
    """A colour matrix under plain SGD, so that any error in a gradient's scale shows."""

    tracks = frozenset({1})

    def __init__(self, settings, track):
        super().__init__(settings, track)
        self.mix = nn.Conv2d(3, 3, 1)
        self.register_buffer("processes", torch.ones(()))

    def relight(self, source, guide):
        return self.mix(source)

    def stages(self, data):
        def compute_loss(batch, memo):
            if torch.distributed.is_initialized():
                self.processes.fill_(torch.distributed.get_world_size())
            return {"l2": (self.mix(batch["source"]) - batch["target"]).square().mean()}

        update = Update(
            "mix", (self.mix,), compute_loss, lambda parameters: torch.optim.SGD(parameters, 0.5)
        )
        return [self.stage("mix", Pairs(data, self.settings), update)]


class Normalised(Linear):
    """In float64, because SGD through batch normalisation amplifies rounding errors."""

    def __init__(self, settings, track):
        super().__init__(settings, track)
        self.mix = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3)).double()
        self.mix.register_forward_pre_hook(lambda module, inputs: inputs[0].double())


class Scaled(Linear):
    """Has a parameter that `Module.to(memory_format=torch.channels_last)` always reallocates."""

    def __init__(self, settings, track):
        super().__init__(settings, track)
        self.mix = nn.Sequential(self.mix, nn.Conv2d(3, 3, 1, groups=3))


class Patched(Linear):
    size_multiple = 24
    defaults = Settings(patch_size=256, steps=1, batch_size=1)
    quick: ClassVar = {"patch_size": 96}


class Idle(Linear):
    def stages(self, data):
        return []


class Overshooting(Relighter):
    """One parameter that rises by 1 each step, while the validation loss is lowest at 3."""

    tracks = frozenset({1})

    def __init__(self, settings, track):
        super().__init__(settings, track)
        self.part = nn.ParameterList([torch.zeros(())])

    def relight(self, source, guide):
        return source

    def stages(self, data):
        def compute_loss(batch, memo):
            return {"level": -self.part[0] if self.part.training else (self.part[0] - 3).abs()}

        samples = Pairs(data.fold(0, 12)[1], self.settings)
        update = Update(
            "climb", (self.part,), compute_loss, lambda parameters: torch.optim.SGD(parameters, 1)
        )
        return [
            Stage("climb", samples, 50, 20, (update,), early_stopping=EarlyStopping(samples, 1, 2))
        ]
