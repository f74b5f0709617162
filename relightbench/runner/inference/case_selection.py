"""Which cases `run` may score: a fixed subset of a split, and none that the model trained on."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from relightbench.data.cases import Split
from relightbench.data.overlap import compute_case_hashes
from relightbench.data.root import open_benchmark_data
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import storage
from relightbench.runner.runs.directory import RunDirectory
from relightbench.scoring.options import ScoringOptions
from relightbench.utils.hashing import hash_strings

_TRAINING_SPLIT = "train"


def select_subset(split: Split, limit: int) -> Split:
    """Return `split` with at most `limit` cases, which depend only on the names in it.

    Scenes take turns, in the order of their names' hashes, and so do the cases within a scene. A
    larger `limit` therefore keeps the cases of a smaller one.
    """
    if limit >= len(split.cases):
        return split
    turns = Counter[str]()
    priorities = {}
    for case in sorted(split.cases, key=lambda case: hash_strings([case.name])):
        scene = case.scene or case.name
        priorities[case.name] = (turns[scene], hash_strings([scene]))
        turns[scene] += 1
    selected = set(sorted(priorities, key=priorities.__getitem__)[:limit])
    note = f"these scores are for a fixed subset: {limit} of the {len(split.cases)} cases"
    cases = tuple(case for case in split.cases if case.name in selected)
    return replace(split, cases=cases, notes=(*split.notes, note))


def list_trained_cases(
    source: storage.PathLike, split: Split, options: ScoringOptions
) -> list[str]:
    """Return the names of the cases whose input or ground truth some weights were trained on.

    Args:
        source: A run, a method with shipped weights, or a weights file. Nothing is known of a file
            that is not in a run.
        split: The cases.
        options: The options that selected `split`.
    """
    directory = RunDirectory.locate_weights(source)
    if training_hashes := directory.read_training_hashes():
        case_hashes = compute_case_hashes(split.cases, options.progress)
        return [name for name, hashes in case_hashes.items() if hashes & training_hashes]
    return _list_cases_by_scene(directory, split, options)


def check_training_overlap(
    source: storage.PathLike, split: Split, options: ScoringOptions
) -> list[str]:
    """Reject a split with images that `source` was trained on, unless it is the training split.

    The arguments are those of `list_trained_cases`.

    Returns:
        A note if the training split was asked for and the model has seen it.

    Raises:
        RelightbenchError: The model was trained on an input or ground truth of another split.
    """
    names = list_trained_cases(source, split, options)
    if not names:
        return []
    overlap = f"{len(names)} of the {len(split.cases)} cases of {split.name}"
    if options.split == _TRAINING_SPLIT:
        return [f"the model was trained on the images of {overlap}, so these are training scores"]
    raise RelightbenchError(
        f"the model was trained on the images of {overlap}: {format_truncated_list(names)}. Score "
        "other data, or train with this --split held out; --split train scores the training set."
    )


def _list_cases_by_scene(
    directory: RunDirectory, split: Split, options: ScoringOptions
) -> list[str]:
    """For a run without pixel hashes, match a held-out split with its data root's scenes."""
    is_held_out = options.split and options.split not in options.benchmark.splits
    if is_held_out and directory.has_config:
        with suppress(RelightbenchError):
            config = directory.read_config()
            data = open_benchmark_data(options.benchmark, options.data)
            scenes = data.load_scenes().exclude_scenes(config.held_out or ())
            names = [case.name for case in split.cases if case.scene in scenes]
            if names and scenes.compute_fingerprint() == config.training_content:
                return names
    return []
