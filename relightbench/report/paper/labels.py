"""Decides what a row shows beside its name, so that no difference between rows goes unstated."""

import re
from collections.abc import Collection, Sequence

from relightbench.ranking.recipes import (
    get_overrides,
    get_training_mapping,
    list_caveats,
    list_shortcuts,
)
from relightbench.ranking.types import Table
from relightbench.scoring.results import Result

# These presets are a method's own recipe, so they need no mention.
_STANDARD_PRESETS = ("", "paper", "default")
_LENGTH_SETTINGS = {"steps", "epochs"}


def get_settings(result: Result) -> dict[str, object]:
    """Return everything that an ablation can vary: the preset, settings and model arguments."""
    recorded = {key: result.training.get(key) for key in ("preset", "weights", "weights_key")}
    settings = {key: value for key, value in recorded.items() if value}
    return settings | get_training_mapping(result, "settings") | get_overrides(result)


def find_varied_settings(tables: Sequence[Table]) -> list[str]:
    """Return the keys of the settings in which the runs of any one table differ."""
    keys = []
    for table in tables:
        runs = list(filter(None, (get_settings(entry.result) for entry in table.entries)))
        all_keys = dict.fromkeys(key for settings in runs for key in settings)
        keys += [key for key in all_keys if len({repr(settings.get(key)) for settings in runs}) > 1]
    keys = list(dict.fromkeys(keys))
    presets = {
        str(entry.result.training.get("preset")) for table in tables for entry in table.entries
    }
    # "modified paper" only repeats that some setting was changed.
    if "preset" in keys and presets <= {"paper", "modified paper", "None"}:
        keys.remove("preset")
    return keys


def format_setting(value: object) -> str:
    """Format a setting as it is written after `--set`."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)


def list_remarks(result: Result, table: Table, shown_settings: Collection[str]) -> list[str]:
    """Describe how `result` differs from the published method or from the others in `table`.

    Args:
        result: One of the table's results.
        table: Its neighbours.
        shown_settings: The keys that have columns of their own, and need no remark.
    """
    remarks = [] if "preset" in shown_settings else _describe_preset(result)
    if get_overrides(result):  # They say how the recipe was modified.
        remarks = [remark for remark in remarks if remark != "modified recipe"]
    named_settings = re.findall(r"(\w+)=", result.name)  # as in a default name, "unet (width=8)"
    remarks += [
        f"{key}={format_setting(value)}"
        for key, value in get_overrides(result).items()
        if key not in shown_settings and key not in named_settings
    ]
    remarks += list_shortcuts(result)
    neighbours = [entry.result for entry in table.entries]
    if not (_LENGTH_SETTINGS & {*get_overrides(result), *shown_settings}):
        remarks += _describe_step_count(result, neighbours)
    return [*remarks, *_describe_training_set(result, neighbours), *list_caveats(result)]


def _describe_preset(result: Result) -> list[str]:
    preset, *states = str(result.training.get("preset") or "").split(", ")  # as in ", unfinished"
    if result.training.get("training_set") == "none" and not result.training.get("parameters"):
        return states  # A preset changes nothing in a method such as `copy`.
    if preset == "shipped":
        return ["extra data", *states]
    if preset == "modified paper":
        return ["modified recipe", *states]
    return states if preset in _STANDARD_PRESETS else [f"{preset} preset", *states]


def _describe_step_count(result: Result, neighbours: Sequence[Result]) -> list[str]:
    """Return the step count if another run of the same method and preset has another one."""

    def count_steps(run: Result) -> int:
        return sum(run.training.get("stage_steps") or ())

    def identify_recipe(run: Result) -> list[object]:
        return [run.training.get("method"), run.training.get("preset"), get_overrides(run)]

    counts = {
        count_steps(run) for run in neighbours if identify_recipe(run) == identify_recipe(result)
    }
    is_stated = result.training.get("budget") or not count_steps(result)
    return [] if is_stated or len(counts - {0}) < 2 else [f"{count_steps(result):,} steps"]


def _describe_training_set(result: Result, neighbours: Sequence[Result]) -> list[str]:
    """Return the parts of the training set's description that some trained neighbour lacks."""
    parts = _split_training_set(result)
    others = list(filter(None, map(_split_training_set, neighbours)))
    distinct = [
        part
        for part in parts
        if any(part not in other for other in others)
        or part.startswith("starting from")
        or (part == "synthetic" and not result.synthetic)
    ]
    if result.training.get("training_fraction"):  # `list_caveats` states the amount.
        distinct = [part for part in distinct if not re.fullmatch(r"\d+ (scenes|pairs)", part)]
    return (
        [f"trained on {', '.join(distinct)}".replace("on starting", "starting")] if distinct else []
    )


def _split_training_set(result: Result) -> list[str]:
    """Split a description such as "VIDIT, 300 scenes, 40 lights"; the lights follow the method."""
    description = str(result.training.get("training_set") or "none")
    if description.startswith(("none", "unknown", "extra data")):
        return []
    return [part for part in description.split(", ") if not re.fullmatch(r"\d+ lights?", part)]
