"""Finds the torch modules behind any callable, and puts them in eval mode on a device."""

import functools
import inspect
import itertools
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from relightbench.errors import RelightbenchError

_MAX_SEARCH_DEPTH = 5
_MAX_SEARCHED_ITEMS = 1000  # of one container


def find_networks(model: object) -> list[nn.Module]:
    """Return the outermost modules that `model` is or refers to.

    References are followed through closures, globals, defaults, partials, attributes and
    containers, so a lambda around a network and a `diffusers` pipeline are both covered.
    """
    networks: list[nn.Module] = []
    visited: dict[int, object] = {}  # It keeps the objects alive, so that their ids stay unique.
    pending = deque([(model, 0)])
    while pending:
        value, depth = pending.popleft()
        if id(value) in visited or depth > _MAX_SEARCH_DEPTH:
            continue
        visited[id(value)] = value
        if isinstance(value, nn.Module):
            networks.append(value)
            visited.update((id(module), module) for module in value.modules())
        pending.extend((reference, depth + 1) for reference in _list_references(value))
    children = {id(child) for network in networks for child in list(network.modules())[1:]}
    return [network for network in networks if id(network) not in children]


def _list_references(value: object) -> Iterable[object]:
    if isinstance(value, type | types.ModuleType | Tensor | str | bytes | int | float):
        return ()
    if isinstance(value, nn.Module):
        attributes = (item for module in value.modules() for item in vars(module).items())
        return [attribute for name, attribute in attributes if not name.startswith("_")]
    if isinstance(value, types.FunctionType):
        references = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        with suppress(ValueError):  # A closure may have an empty cell.
            variables = inspect.getclosurevars(value)
            references += [*variables.nonlocals.values(), *variables.globals.values()]
        return references
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return list(itertools.islice(items, _MAX_SEARCHED_ITEMS))
    return list(getattr(value, "__dict__", {}).values())


def set_eval_mode(network: nn.Module, restore: ExitStack) -> None:
    """Put `network` in eval mode, and push onto `restore` what resets each submodule's mode."""
    for module in network.modules():
        if module.training:
            restore.callback(setattr, module, "training", True)
    try:
        network.eval()
    except NotImplementedError:  # The mode of an exported program is fixed in its graph.
        for module in network.modules():
            _reject_training_graph(module)
            module.training = False


def _reject_training_graph(module: nn.Module) -> None:
    if not isinstance(module, torch.fx.GraphModule):
        return
    for node in module.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in schema.arguments] if schema else []
        arguments = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        is_dropout = arguments.get("train") is True and arguments.get("p")
        is_batch_norm = arguments.get("training") is True and arguments.get("running_mean")
        if is_dropout or is_batch_norm:
            raise RelightbenchError(
                f"the program was exported in training mode, so its {node.name} would behave as in "
                "training; call model.eval() before torch.export.export"
            )


@contextmanager
def use_for_inference(
    networks: Iterable[nn.Module], device: torch.device, memory_format: torch.memory_format
) -> Iterator[ExitStack]:
    """Move `networks` to `device` in eval mode, and restore their devices and modes on exit.

    A network that spans several devices or is offloaded stays where it is.

    Yields:
        The stack that restores them, to which further callbacks may be added.
    """
    with ExitStack() as restore:
        for network in networks:
            set_eval_mode(network, restore)
            devices = {tensor.device for tensor in (*network.parameters(), *network.buffers())}
            is_offloaded = hasattr(network, "_hf_hook") or torch.device("meta") in devices
            spans_gpus = sum(other.type != "cpu" for other in devices) > 1
            if devices and not is_offloaded and not spans_gpus:
                restore.callback(nn.Module.to, network, min(devices, key=str))
                nn.Module.to(network, device, memory_format=memory_format)  # type: ignore[call-overload]
        yield restore


@contextmanager
def observe_module_calls(callback: Callable[[nn.Module], object]) -> Iterator[None]:
    """Call `callback` before each call of any module, and run compiled modules eagerly."""

    def run_callback(module: nn.Module, inputs: object) -> None:
        callback(module)

    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled; it is slow to import.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(run_callback))
        yield
