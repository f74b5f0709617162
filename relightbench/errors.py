"""Errors that a user can fix. Only the command line turns them into exit codes."""

from collections.abc import Iterable, Sequence

_MAX_MESSAGE_LENGTH = 10_000  # enough for one problem with each of 90 files


class RelightbenchError(Exception):
    """A problem with the user's input or machine. The message states the fix."""


class ValidationError(RelightbenchError):
    """Several problems with one subject, reported together."""

    def __init__(self, subject: str, problems: Iterable[str]) -> None:
        self.subject = subject
        self.problems = list(problems)
        super().__init__(subject, self.problems)

    def __str__(self) -> str:
        lines = []
        length = 0
        for problem in self.problems:
            line = problem if len(problem) < 1500 else f"{problem[:1200]} ... {problem[-200:]}"
            lines.append(line)
            length += len(line)
            if length > _MAX_MESSAGE_LENGTH:
                break
        if omitted_count := len(self.problems) - len(lines):
            lines.append(f"and {omitted_count} more problems")
        return "\n  - ".join([f"{self.subject}:", *lines])


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the rest."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def require_minimum(parameter: str, value: int | None, minimum: int) -> None:
    """Raise `RelightbenchError` if `value` is below `minimum`. None means that it was not given."""
    if value is not None and value < minimum:
        raise RelightbenchError(f"{parameter} must be >= {minimum}, got {value}")
