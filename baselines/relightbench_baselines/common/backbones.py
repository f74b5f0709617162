"""ImageNet networks from timm, by name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relightbench import RelightbenchError
from relightbench.runner.pretrained import Pretrained
from relightbench_baselines.common.layers import resize_features

RESNET18 = "resnet18.a1_in1k"
VGG16 = "vgg16.tv_in1k"
_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_SCALE_COUNT = 5


def _create_timm_model(name: str, **options: Any) -> Any:
    import timm  # It is slow to import, and most methods do not need it.

    try:
        return timm.create_model(name, **options)
    except RuntimeError as error:  # an unknown model or tag, or an unsupported option
        raise RelightbenchError(f"timm cannot create the model {name}: {error}") from error


def _get_tagged_name(network: Any) -> str:
    """Return the name of a timm model with the tag of its weights, which may be the default."""
    config = network.pretrained_cfg
    return ".".join(config[key] for key in ("architecture", "tag") if config.get(key))


class Backbone(Pretrained):
    """Maps N x 3 x H x W images from 0 to 1 to N x `channels[-1]` pooled features.

    Images are normalised as in the model's pre-training, and resized if it has a fixed input size.

    Args:
        name: A timm model, such as "resnet18.a1_in1k".
        multi_scale: Return the five coarsest feature maps instead, finest first, with `channels`.

    Raises:
        RelightbenchError: If timm has no model `name`, or `multi_scale` needs more feature maps.
    """

    __call__: Callable[..., Any]
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, multi_scale: bool = False) -> None:
        options = {"features_only": True} if multi_scale else {"num_classes": 0}
        network = _create_timm_model(name, **options)
        super().__init__(_get_tagged_name(network), network)
        self.multi_scale = multi_scale
        self.channels: list[int] = (
            network.feature_info.channels()[-_SCALE_COUNT:]
            if multi_scale
            else [network.head_hidden_size]
        )
        if multi_scale and len(self.channels) < _SCALE_COUNT:
            raise RelightbenchError(
                f"backbone={name} has {len(self.channels)} feature maps, and this method needs "
                f"{_SCALE_COUNT}; choose a ResNet, DenseNet or EfficientNet"
            )
        config = network.pretrained_cfg
        self.input_size = config["input_size"][1:] if config.get("fixed_input_size") else None
        for key, imagenet_values in _IMAGENET_STATISTICS.items():
            values = tuple(config.get(key, imagenet_values))
            buffer = torch.tensor(values, dtype=torch.float32).view(3, 1, 1)
            self.register_buffer(key, buffer, persistent=values != imagenet_values)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Weights that hold no statistics were trained with ImageNet's."""
        for key in _IMAGENET_STATISTICS.keys() - self._non_persistent_buffers_set:
            state_dict.setdefault(
                prefix + key, torch.tensor(_IMAGENET_STATISTICS[key]).view(3, 1, 1)
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, image: Tensor) -> Any:
        image = resize_features(image, self.input_size or image)
        features = self.network((image - self.mean) / self.std)
        return features[-_SCALE_COUNT:] if self.multi_scale else features


class VggFeatures(Pretrained):
    """Maps images, which it does not normalise, to the outputs of some layers of a VGG.

    Args:
        name: A VGG in timm, such as "vgg16.tv_in1k".
        layer_indices: Indices into its `features`.

    Raises:
        RelightbenchError: If timm has no model `name`, or it has too few layers.
    """

    __call__: Callable[..., list[Tensor]]

    def __init__(self, name: str, layer_indices: Sequence[int]) -> None:
        last_index = max(layer_indices)
        with torch.device("meta"):  # The classifier alone would take half a gigabyte.
            network = _create_timm_model(name)
        layers = network.features[: last_index + 1]
        if len(layers) <= last_index:
            raise RelightbenchError(f"{name} has no layer {last_index}; it has {len(layers)}")
        layers.to_empty(device="cpu")
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()
        super().__init__(_get_tagged_name(network), nn.ModuleDict({"features": layers}))
        self.layer_indices = layer_indices

    def forward(self, features: Tensor) -> list[Tensor]:
        outputs = []
        for index, layer in enumerate(self.network.get_submodule("features").children()):
            features = layer(features)
            if index in self.layer_indices:
                outputs.append(features)
        return outputs
