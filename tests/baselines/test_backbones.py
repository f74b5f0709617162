"""`--set backbone=` with models whose heads, keys and normalisation differ from ResNet's."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.transforms import Normalize

from relightbench import RelightbenchError
from relightbench.runner.runs.weights import load_weights
from relightbench_baselines.common.backbones import Backbone
from relightbench_baselines.common.classifiers import Classifier
from tests.baselines.support import create_model


@pytest.fixture
def publish_model(tmp_path, monkeypatch):
    """Return a function that saves a random timm model as the only one that can be downloaded."""

    def publish_model(name):
        model = timm.create_model(name).eval()
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        paths = {f"timm/{name}": tmp_path / "model.safetensors"}
        monkeypatch.setattr("relightbench.runner.pretrained.download_hub_weights", paths.get)
        return model

    return publish_model


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050.lamb_in1k", "test_resnet.r160_in1k", "test_vit.r160_in1k"]
)
def test_features_match_timm_with_its_own_normalisation(name, publish_model):
    reference = publish_model(name)
    config = timm.data.resolve_model_data_config(reference)
    classifier = Classifier(name.partition(".")[0]).eval()  # The default tag is implied.
    classifier.backbone.load_weights()
    image = torch.rand(2, *config["input_size"])
    features = reference.forward_features(Normalize(config["mean"], config["std"])(image))
    torch.testing.assert_close(
        classifier.backbone(image), reference.forward_head(features, pre_logits=True)
    )
    assert classifier(image[..., :64, :64])["direction"].shape == (2, 8)


def test_dednet_loads_densenet(publish_model):
    reference = publish_model("densenet121.tv_in1k")
    model = create_model("dednet", 3, {"width": 4, "backbone": "densenet121.tv_in1k"}).eval()
    backbone = model.estimator.backbone
    backbone.load_weights()
    image = torch.rand(1, 3, 64, 64)
    normalise = Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    torch.testing.assert_close(backbone(image)[-1], reference.forward_features(normalise(image)))
    assert model.relight(image, image).shape == image.shape


def test_stored_weights_keep_the_normalisation_that_they_were_trained_with():
    trained = Backbone("test_resnet")
    loaded = Backbone("test_resnet")
    load_weights(trained.state_dict(), loaded, "a run")
    assert loaded.mean.flatten().tolist() == [0.5] * 3
    version_2_weights = {
        f"network.{key}": value for key, value in trained.network.state_dict().items()
    }
    load_weights(version_2_weights, loaded, "a run")
    assert loaded.mean.flatten().tolist() == pytest.approx(timm.data.IMAGENET_DEFAULT_MEAN)
    assert loaded.std.flatten().tolist() == pytest.approx(timm.data.IMAGENET_DEFAULT_STD)


def test_published_weights_that_lack_a_tensor_are_rejected(publish_model):
    publish_model("test_resnet.r160_in1k")
    backbone = Backbone("test_resnet")
    backbone.network.extra = torch.nn.Linear(1, 1)
    with pytest.raises(RelightbenchError, match=r"lack extra\.weight"):
        backbone.load_weights()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet19", "cannot create the model resnet19"),
        ("resnet18.a9", "cannot create the model resnet18.a9"),
        ("test_convnext", "backbone=test_convnext has 4 feature maps"),
    ],
)
def test_unusable_backbone_is_named(backbone, message):
    with pytest.raises(RelightbenchError, match=message):
        create_model("dednet", 3, {"width": 4, "backbone": backbone})
