"""`ModelAdapter`: presents any module or function as a method."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from relightbench.data.benchmark import Task
from relightbench.data.cases import Case
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.runner.api import Estimator, Relighter, Settings
from relightbench.runner.inference.models.networks import (
    find_networks,
    observe_module_calls,
    set_eval_mode,
    use_for_inference,
)

UNIT_RANGE = (0.0, 1.0)

_RANGE_MARGIN = 0.25  # Overshoot up to this fraction of the range is ordinary.
_DTYPE_ERROR_PATTERN = re.compile(r"dtype|scalar type|(Input|weight|bias) type", re.IGNORECASE)


def _get_signature(model: Callable[..., Any]) -> inspect.Signature | None:
    """Return the signature of the innermost `forward`, or None for a built-in callable."""
    while isinstance(model, nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, nn.DataParallel) else model._orig_mod
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        return None


def accepts_depth(model: Callable[..., Any], task: Task) -> bool:
    """Return whether `model` has a `depth` parameter, needs a further input, or `uses_depth`."""
    signature = _get_signature(model)
    parameters = signature.parameters if signature else {}
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        for name, parameter in parameters.items()
        if name != "case"
    )
    declares_depth = "depth" in parameters or bool(getattr(model, "uses_depth", False))
    return declares_depth or required_count > len(task.inputs)


class ModelAdapter(Relighter, Estimator):
    """Calls a model with one contiguous image at a time, and checks what it returns.

    Args:
        model: Called as `model(image)` or `model(image, guide)`, and with `depth` and `case` if it
            has such parameters.
        settings: Only those that control the working size, and `depth`, are read.
        track: The number of the task.
        value_range: The values of black and white in the model's images.
        output_key: The index, key or attribute of the prediction in the model's output.

    Attributes:
        networks: The modules that `model` is or refers to.
        clamped_fraction: The largest fraction of an output that lay far outside `value_range`.

    Raises:
        RelightbenchError: `model` cannot be called with the inputs of the task.
    """

    tracks = frozenset({1, 2, 3})
    memory_format = torch.preserve_format
    supports_batches = False

    def __init__(
        self,
        model: Callable[..., Any],
        settings: Settings,
        track: int,
        *,
        value_range: Sequence[float] = UNIT_RANGE,
        output_key: int | str | None = None,
    ) -> None:
        super().__init__(settings, track)
        self.model = model
        self.networks = find_networks(model)
        # Registered so that the state dict, which identifies a run, includes them.
        self.other_networks = nn.ModuleList(item for item in self.networks if item is not model)
        self.clamped_fraction = 0.0
        self._black, self._white = value_range
        self._output_key = output_key
        self._input_dtype = torch.float32
        self._is_calibrated = False
        self._cases: list[Case] = []
        self._restore = ExitStack()
        signature = _get_signature(model)
        names = signature.parameters if signature else {}
        self._takes_case = "case" in names
        self._takes_depth_keyword = "depth" in names
        if signature:
            self._validate_signature(signature)

    def _validate_signature(self, signature: inspect.Signature) -> None:
        roles = [*self.task.inputs, "depth"] if self.settings.depth else list(self.task.inputs)
        positional, keywords = self._arrange_arguments(list(roles))
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            call = ", ".join([*positional, *(f"{name}={name}" for name in keywords)])
            message = f"on this task the model is called as model({call}), which fails: {error}"
            if "missing" in str(error) and "'depth'" not in str(error):
                message += (
                    ". Give that parameter a default, bind it in your build function (--arg passes "
                    "values to that), or look it up from a `case` parameter."
                )
            raise RelightbenchError(message) from None

    def _arrange_arguments(self, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Split the images, of which depth is the last, into positional and keyword arguments."""
        keywords = {"case": list(self._cases)} if self._takes_case else {}
        if self.settings.depth and self._takes_depth_keyword:
            return inputs[:-1], keywords | {"depth": inputs[-1]}
        return inputs, keywords

    def set_cases(self, cases: Sequence[Case]) -> None:
        """Set the cases of the next call. Their ground truth is withheld from the model."""
        self._cases = [replace(case, truth=None, mask=None) for case in cases]
        if self.task.estimates_light:
            self._cases = [
                replace(case, light=None, source_light=None, tags={}) for case in self._cases
            ]

    @contextmanager
    def use_for_inference(self, device: torch.device) -> Iterator[None]:
        """Put the networks on `device` in eval mode, and restore them on exit."""
        self._is_calibrated = False
        self.clamped_fraction = 0.0
        with use_for_inference(self.networks, device, self.memory_format) as self._restore:
            yield

    def relight(self, source: Tensor, guide: Tensor | None, depth: Tensor | None = None) -> Tensor:
        output = self._select_output(self._call_model(source, guide, depth))
        if not isinstance(output, Tensor):
            keys = _list_keys(output)
            advice = f"; choose one of {keys} with --output-key" if keys else ""
            raise RelightbenchError(
                f"the model must return a tensor, and returned a {type(output).__name__}{advice}"
            )
        if output.shape != source.shape:
            raise RelightbenchError(
                f"the model must return a tensor of its input's shape, {tuple(source.shape)}, and "
                f"returned {tuple(output.shape)}"
            )
        relit = output.detach().to(source.device, torch.float32)
        if (self._black, self._white) != UNIT_RANGE:
            relit = (relit - self._black).div_(self._white - self._black)
        is_outside = (relit[..., ::8, ::8] - 0.5).abs() > 0.5 + _RANGE_MARGIN
        self.clamped_fraction = max(self.clamped_fraction, float(is_outside.float().mean()))
        return relit

    def estimate(self, image: Tensor) -> tuple[Tensor, Tensor]:
        output = self._select_output(self._call_model(image, None, None))
        try:
            columns = output.T if isinstance(output, Tensor) else output
            angles, kelvins = (torch.as_tensor(values).reshape(len(image)) for values in columns)
        except (RuntimeError, TypeError, ValueError):
            raise RelightbenchError(
                "the model must return angles in degrees and temperatures in kelvin, as a pair or "
                "as N x 2; --output-key selects them from a larger output"
            ) from None
        return angles, kelvins

    def _call_model(self, source: Tensor, guide: Tensor | None, depth: Tensor | None) -> Any:
        if self._is_calibrated:
            return self._call_once(source, guide, depth)
        # The first call finds any module that `find_networks` missed, and the input's dtype.
        called_modules: list[nn.Module] = []

        def prepare_module(module: nn.Module) -> None:
            called_modules.append(module)
            if module.training:
                set_eval_mode(module, self._restore)

        self._is_calibrated = True
        with observe_module_calls(prepare_module):
            try:
                return self._call_once(source, guide, depth)
            except (RuntimeError, AssertionError) as error:
                dtype = _find_other_dtype([*reversed(called_modules), *self.networks])
                if dtype is None or not _DTYPE_ERROR_PATTERN.search(str(error)):
                    raise
            self._input_dtype = dtype
            return self._call_once(source, guide, depth)

    def _call_once(self, source: Tensor, guide: Tensor | None, depth: Tensor | None) -> Any:
        inputs = [self._rescale(images) for images in (source, guide) if images is not None]
        if depth is not None:
            inputs.append(depth)
        # Copies, because a model may change its inputs in place.
        inputs = [
            tensor.to(self._input_dtype, memory_format=torch.contiguous_format, copy=True)
            for tensor in inputs
        ]
        positional, keywords = self._arrange_arguments(inputs)
        # `DataParallel` cannot split one image, and would insist on its own GPU.
        model = self.model.module if isinstance(self.model, nn.DataParallel) else self.model
        return model(*positional, **keywords)

    def _rescale(self, images: Tensor) -> Tensor:
        if (self._black, self._white) == UNIT_RANGE:
            return images
        return (images * (self._white - self._black)).add_(self._black)

    def _select_output(self, output: Any) -> Any:
        key = self._output_key
        if key is None:
            return output
        if isinstance(output, Mapping) and key in output:
            return output[key]
        if not isinstance(output, Tensor):
            try:
                is_index = re.fullmatch(r"-?\d+", str(key))
                return output[int(key)] if is_index else getattr(output, str(key))
            except (AttributeError, LookupError, TypeError):
                pass
        keys = _list_keys(output)
        raise RelightbenchError(
            f"the model returned a {type(output).__name__} that has no item {key!r}; "
            + (f"--output-key must be one of {keys}" if keys else "leave --output-key out")
        )


def _list_keys(output: Any) -> str:
    """Return the valid values of `output_key` as text, which is empty if there are none."""
    keys: Sequence[object] = []
    if isinstance(output, list | tuple):
        keys = getattr(output, "_fields", range(len(output)))
    elif not isinstance(output, Tensor):
        items = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        keys = [key for key, value in items.items() if isinstance(value, Tensor | list | tuple)]
    return format_truncated_list([str(key) for key in keys], 10)


def _find_other_dtype(networks: Sequence[nn.Module]) -> torch.dtype | None:
    """Return the first floating-point dtype of a parameter other than float32."""
    dtypes = (parameter.dtype for network in networks for parameter in network.parameters())
    candidates = (torch.float16, torch.bfloat16, torch.float64)
    return next((dtype for dtype in dtypes if dtype in candidates), None)
