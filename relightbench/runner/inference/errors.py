"""Reports an exception in a user's model as one message, with advice only where it applies."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relightbench.errors import RelightbenchError
from relightbench.utils.resources import is_out_of_memory

_MAX_REASON_LENGTH = 600
_FOREIGN_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
# The advice of the first pattern that the exception's message matches.
_ADVICE = (
    (
        r"Guard failed|Expected input at .* to be equal to",
        "The program was exported for one input shape. Export it with dynamic shapes, or give "
        "--size or --tile.",
    ),
    (
        r"Sizes of tensors must match except in dimension 1|must match the size of tensor .* "
        r"dimension [23]|is invalid for input of size|divisible|multiple of|can't divide axis",
        "If the sides must be a multiple of some number, give it as --multiple; if the model "
        "takes one size only, give --size or --tile.",
    ),
    (
        r"same device|Input type \(.*cuda|weight type \(.*cuda|to numpy\. Use Tensor\.cpu",
        "Its inputs are on the device of --device. Move its own tensors there, or give --device "
        "cpu.",
    ),
)


class ModelError(RelightbenchError):
    """The code of a model raised an exception, which is the `__cause__`."""


@contextmanager
def explain_model_errors(subject: str, gives_advice: bool = False) -> Iterator[None]:
    """Convert any exception from a user's code into a `ModelError`.

    Args:
        subject: The start of the message, such as `my_model:build failed`.
        gives_advice: Whether the code is a forward pass, to which the sizing options apply.
    """
    try:
        yield
    except RelightbenchError:
        raise
    except Exception as error:
        reason = str(error).strip()[:_MAX_REASON_LENGTH]
        message = f"{subject}: {type(error).__name__}: {reason}{_format_location(error)}"
        if gives_advice and (advice := _find_advice(error)):
            message += f"\n{advice}"
        raise ModelError(message) from error


def _format_location(error: Exception) -> str:
    """Return the innermost line of the traceback that is in the user's own files."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*_FOREIGN_DIRECTORIES, "<")):
            return f"\n  at {frame.filename}:{frame.lineno}, in {frame.name}: {frame.line}"
    return ""


def _find_advice(error: Exception) -> str | None:
    if is_out_of_memory(error):
        return "There is too little memory for an image of this size; give --tile or --size."
    return next((advice for pattern, advice in _ADVICE if re.search(pattern, str(error))), None)
