import pytest

from relightbench.runner.training_images import TrainingImages


@pytest.fixture
def training_images(rendered):
    return TrainingImages(rendered.scenes(), 64, 64)
