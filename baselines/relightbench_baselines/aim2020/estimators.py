"""Three track 2 entries, after their descriptions."""

from collections.abc import Sequence
from dataclasses import dataclass

from relightbench.runner.api import Stage, TrainingImages
from relightbench.runner.samples import Labelled
from relightbench_baselines.common.backbones import RESNET18
from relightbench_baselines.common.classifiers import (
    CLASSIFIER_QUICK_OVERRIDES,
    Classifier,
    ClassifierSettings,
    Ensemble,
    FoldSettings,
)
from relightbench_baselines.common.schedules import create_exponential_schedule


@dataclass(frozen=True)
class DpenetSettings(ClassifierSettings):
    temperature_backbone: str = "resnet50.a1_in1k"


class DPENet(Ensemble):
    """One network for the direction and one for the temperature; the winner of track 2."""

    defaults = DpenetSettings(backbone="resnext101_32x4d.gluon_in1k")
    quick = CLASSIFIER_QUICK_OVERRIDES | {"backbone": RESNET18, "temperature_backbone": RESNET18}

    def __init__(self, settings: DpenetSettings, track: int) -> None:
        direction = Classifier(settings.backbone, ["direction"])
        temperature = Classifier(settings.temperature_backbone, ["temperature"])
        super().__init__(settings, track, [direction, temperature])

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples = Labelled(data, self.settings)
        return [
            self.stage(member.name, samples, member.create_update(self.adam()))
            for member in self.members
        ]


class LightNet(Ensemble):
    """DenseNet-121 with two heads."""

    defaults = ClassifierSettings(backbone="densenet121.tv_in1k", learning_rate=1e-3, epochs=500)
    quick = CLASSIFIER_QUICK_OVERRIDES

    def __init__(self, settings: ClassifierSettings, track: int) -> None:
        super().__init__(settings, track, [Classifier(settings.backbone)])

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        samples, held_out = (Labelled(subset, self.settings) for subset in data.fold(0, 3))
        update = self.members[0].create_update(self.adam())
        schedule = create_exponential_schedule(0.01)
        return [self.stage("classify", samples, update, schedule=schedule, held_out=held_out)]


class EfficientNet(Ensemble):
    """One EfficientNet for both tasks, averaged over folds that stop early."""

    defaults = FoldSettings(backbone="efficientnet_b0.ra_in1k", mirror=False)
    quick = CLASSIFIER_QUICK_OVERRIDES | {"models": 2, "steps": 120, "learning_rate": 2e-3}
    settings: FoldSettings

    def __init__(self, settings: FoldSettings, track: int) -> None:
        members = [Classifier(settings.backbone) for _ in range(settings.models)]
        super().__init__(settings, track, members)

    def stages(self, data: TrainingImages) -> Sequence[Stage]:
        schedule = create_exponential_schedule(0.99**self.settings.epochs)
        stages = []
        for index, member in enumerate(self.members):
            samples, held_out = (
                Labelled(subset, self.settings) for subset in data.fold(index, self.settings.folds)
            )
            update = member.create_update(self.adam(weight_decay=1e-3))
            stage = self.stage(
                f"fold {index}", samples, update, schedule=schedule, held_out=held_out, patience=5
            )
            stages.append(stage)
        return stages
