"""A submission: its name, its files and its readme."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import PRIVATE, SYNTHETIC, Picture, Split
from relightbench.data.matching import match_names
from relightbench.data.truth import select_image_files
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io.files import ARCHIVE_SUFFIXES, File, open_files
from relightbench.io.images import READABLE_SUFFIXES
from relightbench.scoring.results import UNMATCHED_NOTE, Item, Result, aggregate_scores
from relightbench.scoring.signature import Signature
from relightbench.utils.hashing import hash_strings

_NON_IMAGE_SUFFIXES = (".npy", ".txt", ".json", ".csv")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "msecs", "millisec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
}
# A key without a unit means seconds only if it has no other words, one of which may be the unit.
_UNITLESS_KEY_WORDS = {"per", "image", "img", "frame", "on", "gpu", "cpu", "mean", "avg", "average"}
_RATE_PATTERN = re.compile(r"(/|\bper )\s*(s|sec|second|min|minute)\b")
_MISSING_RUNTIME_NOTE = (
    "readme.txt states no run time per image in a known unit; save it as UTF-8 with a line such as "
    "'runtime per image [s] : 0.017'"
)


@dataclass(frozen=True)
class ValidationReport:
    """Any of `problems` rejects the submission; `notes` do not affect its scores."""

    problems: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __add__(self, other: "ValidationReport") -> "ValidationReport":
        return ValidationReport([*self.problems, *other.problems], [*self.notes, *other.notes])


def format_unmatched_notes(names: Sequence[str]) -> list[str]:
    """Return the note, if any, on the files or rows `names` that match no case."""
    return [f"{UNMATCHED_NOTE}: {format_truncated_list(names, 100)}"] if names else []


@dataclass(frozen=True)
class Submission:
    """The files at one path. A `path` of None stands for the task's reference method."""

    name: str
    path: Path | None
    files: Sequence[File] = ()
    problem: str = ""  # why `path` could not be opened

    def match_pictures(
        self, split: Split, benchmark: Benchmark
    ) -> tuple[dict[str, Picture], ValidationReport]:
        """Return the image of each case that has exactly one, by case name, and any mismatches."""
        if self.problem:
            return {}, ValidationReport([self.problem])
        if self.path is None:
            return {case.name: case.input for case in split.cases if case.input}, ValidationReport()
        names = [case.name for case in split.cases]
        files, alternatives = _separate_unreadable_copies(select_image_files(self.files))
        # A file with an unknown extension is decoded too, if it alone has a case's name.
        missing = {name.casefold() for name in names} - {file.stem.casefold() for file in files}
        files += [
            file
            for file in self.files
            if file.stem.casefold() in missing and file.suffix not in _NON_IMAGE_SUFFIXES
        ]
        if not files:
            listing = format_truncated_list([file.path for file in self.files])
            problem = f"no images, only {listing}; give a directory or zip of PNG files"
            return {}, ValidationReport([problem])
        candidates = [(file.path_without_suffix, file.path) for file in files]
        matches = match_names(names, candidates, benchmark.lighting.strip_labels)
        pictures = {name: Picture(files[index]) for name, index in matches.indices.items()}
        if matches.has_duplicates:
            advice = (
                "to score only some of the files, give a pattern, such as --match '*_fake_B.png'"
            )
            return pictures, ValidationReport([advice, *matches.problems])
        if matches.problems:
            return pictures, ValidationReport(matches.problems)
        archives = [file.path for file in self.files if file.suffix in ARCHIVE_SUFFIXES]
        unused = [*matches.extra, *alternatives, *archives]
        return pictures, ValidationReport(notes=format_unmatched_notes(unused))

    def build_result(
        self,
        benchmark: Benchmark,
        split: Split,
        report: ValidationReport,
        *,
        mark: str = "",
        signature: Signature | None = None,
        items: Sequence[Item] = (),
        set_scores: dict[str, float] | None = None,
        prediction_hashes: Sequence[str] = (),
        custom_metrics: dict[str, int] | None = None,
    ) -> Result:
        """Return this submission's result, which has no scores if `report` has a problem.

        Args:
            benchmark: The benchmark of `split`.
            split: The cases that were validated or scored.
            report: The problems and notes.
            mark: Whether the ground truth is synthetic or private.
            signature: The signature, if anything was scored.
            items: The values of each case.
            set_scores: The values of the set-level metrics.
            prediction_hashes: The hash of each case's prediction.
            custom_metrics: The direction of each custom metric, by name.
        """
        items = [] if report.problems else list(items)
        readme = self._read_readme()
        runtime = _parse_runtime(readme or {})
        scores = aggregate_scores(items, custom_metrics or ()) | (set_scores or {}) if items else {}
        notes = [*report.notes, *split.notes]
        if readme is not None and runtime is None:
            notes.append(_MISSING_RUNTIME_NOTE)
        return Result(
            name=self.name,
            track=benchmark.task.number,
            signature=str(signature or ""),
            scores=scores,
            items=items,
            problems=list(report.problems),
            notes=notes,
            split=split.name,
            synthetic=SYNTHETIC in mark,
            private=PRIVATE in mark,
            runtime_seconds=runtime,
            readme=readme or {},
            predictions_hash="" if report.problems else hash_strings(prediction_hashes),
            source_hash=hash_strings([str(self.path and self.path.resolve())])[:16],
            benchmark=benchmark.name,
            ranked_by=benchmark.ranked_by,
            own_metrics=custom_metrics or {},
        )

    def _read_readme(self) -> dict[str, str] | None:
        """Return the `key : value` lines of the submission's `readme.txt`, or None if it has none.

        Of several, one with a run time is preferred, then one above images, then the shallowest.
        """
        readmes = {file.path: _parse_readme(file) for file in filter(_is_readme, self.files)}
        if len(readmes) < 2:
            return next(iter(readmes.values()), None)
        first_image = next((file.path for file in select_image_files(self.files)), "")

        def get_priority(path: str) -> tuple[bool, bool, int]:
            is_above_images = first_image.startswith(path[: path.rfind("/") + 1])
            return not _find_runtime_lines(readmes[path]), not is_above_images, path.count("/")

        return readmes[min(readmes, key=get_priority)]


def _separate_unreadable_copies(files: Sequence[File]) -> tuple[list[File], list[str]]:
    """Return `files` without any like `a.exr` beside a readable `a.png`, and the omitted paths."""
    readable = {file.path_without_suffix for file in files if file.suffix in READABLE_SUFFIXES}
    copies = {
        file.path
        for file in files
        if file.suffix not in READABLE_SUFFIXES and file.path_without_suffix in readable
    }
    return [file for file in files if file.path not in copies], sorted(copies)


def _is_readme(file: File) -> bool:
    return file.name.lower() == "readme.txt"


def _parse_readme(file: File) -> dict[str, str]:
    text = ""
    with suppress(RelightbenchError):  # The readme is optional, so it never rejects a submission.
        text = file.read(2**20).decode("utf-8-sig", errors="replace")
    lines = (line.partition(":") for line in text.splitlines()[:100])
    return {" ".join(key.split()): value.strip() for key, colon, value in lines if colon}


def _find_runtime_lines(readme: dict[str, str]) -> list[tuple[str, str]]:
    """Return the rest of the key, and the value, of each line that starts with "runtime"."""
    matches = (
        (re.fullmatch("run.?time(.*)", key.casefold()), text) for key, text in readme.items()
    )
    return [(match[1], text.casefold()) for match, text in matches if match]


def _parse_runtime(readme: dict[str, str]) -> float | None:
    """Return the seconds per image, or None if the line is missing, repeated or ambiguous."""
    lines = [
        (key, text)
        for key, text in _find_runtime_lines(readme)
        if not re.search(r"total|batch|\ball\b|images|imgs", key)
    ]
    if len(lines) != 1 or _RATE_PATTERN.search(lines[0][0]):
        return None
    ((key, text),) = lines
    match = re.fullmatch(r"([\d.,]+(?:e[+-]?\d+)?)\s*([^\W\d]*)(?:\s*(?:/|per )im\w*)?", text)
    if not match:
        return None
    # A unit after the number overrides the key's, which may be the template's unedited "[s]".
    key_words = re.findall(r"[^\W\d_]+", key)
    units = [match[2], *(word for word in key_words if word in _SECONDS_PER_UNIT)]
    if _UNITLESS_KEY_WORDS.issuperset(key_words):
        units.append("s")
    factor = _SECONDS_PER_UNIT.get(next(filter(None, units), ""))
    if factor is None or (factor < 1 and re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1])):
        return None  # In "1,250 ms" the comma may separate thousands or decimals.
    with suppress(ValueError):
        if math.isfinite(runtime := float(match[1].replace(",", ".")) * factor):
            return float(f"{runtime:.15g}")  # Drop the rounding error of the product.
    return None


def derive_submission_names(paths: Sequence[Path]) -> list[str]:
    """Return a unique name for each path: its stem, prefixed by its parent's name on a clash."""
    paths = [path.resolve() if path.name in ("", "..") else path.absolute() for path in paths]
    stems = [path.name if path.is_dir() else path.stem for path in paths]
    counts = Counter(stem.casefold() for stem in stems)
    names = [
        f"{path.parent.name}-{stem}" if counts[stem.casefold()] > 1 else stem
        for path, stem in zip(paths, stems, strict=True)
    ]
    return deduplicate_names(names)


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with -2, -3 and so on appended to repeats, ignoring case."""
    seen = set()
    unique_names = []
    for name in names:
        candidate = name
        number = 1
        while candidate.casefold() in seen:
            number += 1
            candidate = f"{name}-{number}"
        seen.add(candidate.casefold())
        unique_names.append(candidate)
    return unique_names


def open_submission(
    name: str, path: Path, stack: ExitStack, match: str | None = None
) -> Submission:
    """List the files at `path`. A failure is returned as the submission's `problem`.

    Args:
        name: The submission's name.
        path: A directory, zip archive or single file.
        stack: Keeps an archive open.
        match: A glob pattern that a file's stem, name or path must match; the readme is exempt.
    """

    def is_selected(file: File) -> bool:
        if not match or _is_readme(file):
            return True
        return any(fnmatch(text, match) for text in (file.stem, file.name, file.path))

    try:
        files = stack.enter_context(open_files(path))
    except (RelightbenchError, PermissionError) as error:
        return Submission(name, path, problem=str(error))
    if not files:
        return Submission(name, path, problem=f"{path.name} holds no files")
    if selected := list(filter(is_selected, files)):
        return Submission(name, path, selected)
    problem = f"{path.name} holds no file that matches {match!r}; the first is {files[0].path}"
    return Submission(name, path, problem=problem)


def reject_truth_links(submissions: Sequence[Submission], split: Split) -> list[Submission]:
    """Give a `problem` to each submission that has a hard or symbolic link to the ground truth."""
    truth_files = {*split.label_files, *(case.truth.file for case in split.cases if case.truth)}
    truth_by_path = {os.path.normpath(file.disk_path.absolute()): file for file in truth_files}
    truth_inodes = {file.get_inode() for file in truth_by_path.values()} - {None}

    def check_links(submission: Submission) -> Submission:
        links = [
            file.path
            for file in submission.files
            if file.get_inode() in truth_inodes
            and os.path.normpath(file.disk_path.absolute()) not in truth_by_path
        ]
        if not links:
            return submission
        listing = format_truncated_list(links)
        problem = f"these files are links to the ground truth: {listing}; submit real files"
        return replace(submission, files=(), problem=problem)  # The readme may be such a link too.

    return list(map(check_links, submissions))
