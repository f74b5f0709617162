"""Backbones that start from published weights."""

from safetensors import safe_open
from torch import nn

from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.downloads import download_hub_weights


class Pretrained(nn.Module):
    """Marks all or part of a timm model, whose weights the runner loads before training.

    Constructing one downloads nothing, so a finished run predicts offline.

    Args:
        name: The model's name in timm, such as "resnet18.a1_in1k".
        network: The model, or a part of it whose state-dict keys are the model's.
    """

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.network = network

    def load_weights(self) -> None:
        """Download the published weights unless they are cached, and load them into `network`.

        Raises:
            RelightbenchError: If the download fails, or the file lacks a tensor of `network`.
        """
        with safe_open(download_hub_weights(f"timm/{self.name}"), "pt") as file:
            # With features_only, timm flattens a key such as features.conv0 to features_conv0.
            file_keys = {key.replace(".", "_"): key for key in list(file.keys())}
            state_dict = {
                key: file.get_tensor(file_key)
                for key in self.network.state_dict()
                if (file_key := file_keys.get(key.replace(".", "_")))
            }
        if missing_keys := self.network.load_state_dict(state_dict, strict=False).missing_keys:
            raise RelightbenchError(
                f"the weights of timm/{self.name} lack {format_truncated_list(missing_keys)}"
            )
