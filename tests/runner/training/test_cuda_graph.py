import pytest
import torch

from tests.runner.training.support import Interrupt, read_log, read_weights
from tests.support import train_tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_replayed_steps_give_the_eager_losses_and_resume_exactly(rendered, tmp_path):
    settings = {"steps": 20, "ema_decay": 0.9, "clip_norm": 1, "accumulation_steps": 2}

    def train_unet(name, **options):
        options |= {"device": "cuda", "precision": "fp32"}
        train_tiny_model("unet", rendered, tmp_path / name, settings, **options)
        return [float(row["value"]) for row in read_log(tmp_path / name)]

    assert train_unet("replayed", compiled=True) == pytest.approx(train_unet("eager"), rel=0.02)
    with pytest.raises(KeyboardInterrupt):
        train_unet("resumed", compiled=True, callbacks=[Interrupt(5)])
    train_unet("resumed", compiled=True)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "replayed")
