"""Loads stored results, and scores the entries that have none for the requested options."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from relightbench.benchmarks.registry import find_installed_benchmark
from relightbench.data.benchmark import Benchmark
from relightbench.data.cases import Split
from relightbench.data.root import BenchmarkData, open_benchmark_data
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.metrics.registry import IMAGE_METRICS, SET_METRICS
from relightbench.ranking.discovery import ClassifiedPath, PathClassifier
from relightbench.ranking.seeds import SEED_KEYS, merge_seeds
from relightbench.ranking.types import REFERENCE_METHODS, Entry
from relightbench.scoring.evaluation import compute_signature, open_split, score_submissions
from relightbench.scoring.options import ScoringKeywords, ScoringOptions
from relightbench.scoring.results import RESULT_FILE, Result
from relightbench.scoring.signature import Signature, get_comparable_signature

_UNTRUSTED_RESULT = (
    "this is a stored result among uploads, where anyone could have edited it; ask for the "
    "predictions, or name the file on the command line if you trust it"
)
# The scoring options that a signature records under the same name.
_VARIANT_OPTIONS = ("ssim", "lpips_net", "crop_border")


@dataclass
class EntryCollection:
    """The entries below some paths, and the data that they were scored on."""

    entries: list[Entry] = field(default_factory=list)  # including the rejected ones
    references: list[Entry] = field(default_factory=list)
    splits: dict[str, Split | None] = field(default_factory=dict)  # by comparable signature
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def collect_entries(
    paths: Sequence[Path],
    keywords: ScoringKeywords,
    stack: ExitStack,
    *,
    with_splits: bool = False,
    with_references: bool = False,
) -> EntryCollection:
    """Find, load and score the entries below `paths`.

    Args:
        paths: Results, runs, submissions, or directories of them.
        keywords: The scoring options that the caller set explicitly.
        stack: Keeps archives of the ground truth open, so that `splits` can be read.
        with_splits: Whether to open the splits of stored results, where they are available.
        with_references: Whether to open them and also score their reference rows.

    Returns:
        The entries, with seeds merged. A rejected entry has `problems` and no scores.

    Raises:
        RelightbenchError: If a path does not exist, there is no entry, or a submission needs a
            benchmark and `keywords` names none.
    """
    keywords = keywords | {"cache": keywords.get("cache", True)}
    named_paths = filter(None, (*paths, keywords.get("truth"), keywords.get("data")))
    if missing := [str(path) for path in named_paths if not Path(path).exists()]:
        raise RelightbenchError(f"{format_truncated_list(missing)} does not exist")
    collection = EntryCollection()
    named_scorer = None
    if keywords.get("track") is not None or keywords.get("benchmark") is not None:
        options = ScoringOptions.from_keywords(keywords)
        named_scorer = EntryScorer(options, keywords, stack, collection)
    _discover_entries(paths, named_scorer, collection)
    for key, entries in _group_by_split(collection, named_scorer, keywords).items():
        collection.benchmarks[key.benchmark.name] = key.benchmark
        scorer = named_scorer
        if scorer is None or key.split or key.subset:
            options = ScoringOptions.from_keywords(keywords, key.benchmark)
            options = replace(options, split=key.split or options.split)
            scorer = EntryScorer(options, keywords, stack, collection, key.subset)
        scorer.score_entries(entries, with_references)
        if with_splits or with_references:
            scorer.open_stored_splits(entries, with_references)
        scorer.mark_private_entries(entries)
    _skip_copies_of_data(collection)
    collection.entries = merge_seeds(collection.entries)
    return collection


class _SplitKey(NamedTuple):
    benchmark: Benchmark
    split: str | None  # None for the split that the keywords select
    subset: frozenset[str]  # the cases of a run with `--limit`, or empty


def _group_by_split(
    collection: EntryCollection, named_scorer: "EntryScorer | None", keywords: ScoringKeywords
) -> dict[_SplitKey, list[Entry]]:
    """Group the entries of installed benchmarks by the cases that they are checked or scored on.

    With a data root and no split in `keywords`, a stored result is checked on its own split.
    """
    find_benchmark = cache(find_installed_benchmark)
    keeps_split = keywords.get("data") and not keywords.get("split")
    groups = defaultdict(list)
    for entry in collection.entries:
        result = entry.result
        benchmark = (
            named_scorer.options.benchmark if named_scorer else find_benchmark(result.benchmark)
        )
        if benchmark is None:
            continue
        split = result.split.rpartition("/")[2]  # A user's own splits are named "data/split".
        is_limited = result.training.get("limit")
        key = _SplitKey(
            benchmark,
            split if keeps_split and split in benchmark.splits else None,
            frozenset(item["name"] for item in result.items if is_limited),
        )
        groups[key].append(entry)
    return groups


def _skip_copies_of_data(collection: EntryCollection) -> None:
    """Skip a copy of the inputs or the ground truth that lies beside a team's own predictions."""
    input_hashes = {entry.result.predictions_hash for entry in collection.references}
    copies = {}
    teams = set()
    for index, entry in enumerate(collection.entries):
        result = entry.result
        team, separator, _ = result.name.rpartition("/")
        if entry.stored or not separator:
            continue
        if result.scores and result.predictions_hash in input_hashes:
            copies[index] = team, "inputs"
        elif result.scores and result.predictions_hash[:12] == _get_truth_hash(result):
            copies[index] = team, "ground truth"
        else:
            teams.add(team)
    for index, (team, original) in reversed(copies.items()):
        if team in teams:
            name = collection.entries.pop(index).result.name
            collection.skipped.append(f"{name} (a copy of the {original})")


def _get_truth_hash(result: Result) -> str:
    return Signature.parse(result.signature).truth


def _discover_entries(
    paths: Sequence[Path], scorer: "EntryScorer | None", collection: EntryCollection
) -> None:
    """Add the entries below `paths` to `collection`; `scorer` is None if no benchmark is named."""
    benchmark = scorer.options.benchmark if scorer else None
    classifier = PathClassifier(
        accepts_tables=bool(benchmark and benchmark.task.estimates_light),
        get_case_names=lambda: [case.name for case in scorer.split.cases] if scorer else [],
    )
    visited = set()
    for root in paths:
        classified_paths = list(classifier.classify_path(root))
        is_trusted = all(classified.kind != "upload" for classified in classified_paths)
        for classified in classified_paths:
            path = classified.path
            if classified.kind == "skipped":
                reason = f" ({classified.reason})" if classified.reason else ""
                collection.skipped.append(path.relative_to(root).as_posix() + reason)
            elif path.absolute() not in visited:
                visited.add(path.absolute())
                for entry in _load_entries(classified, root, benchmark, is_trusted):
                    if benchmark is None or entry.result.benchmark == benchmark.name:
                        collection.entries.append(entry)
                    else:
                        collection.skipped.append(f"{path.name} (for {entry.result.benchmark})")
    if not collection.entries:
        restriction = f" for {benchmark.cli_option}" if benchmark else ""
        listing = format_truncated_list(list(map(str, paths)))
        raise RelightbenchError(f"there are no results or submissions{restriction} in {listing}")
    unassigned = [
        entry.result.name or str(entry.predictions)
        for entry in collection.entries
        if entry.predictions and not entry.result.benchmark
    ]
    if unassigned:
        raise RelightbenchError(
            f"give --track or --benchmark to score {format_truncated_list(unassigned)}"
        )


def _load_entries(
    classified: ClassifiedPath, root: Path, benchmark: Benchmark | None, is_trusted: bool
) -> list[Entry]:
    """Return the stored entries at a path, or one entry that is yet to be scored."""
    path = classified.path
    name = ""
    if (relative_path := (classified.named_after or path).relative_to(root)).name:
        name = (relative_path if path.is_dir() else relative_path.with_suffix("")).as_posix()
    unscored = Result(name, track=0)
    if benchmark:
        unscored = Result(name, benchmark.task.number, benchmark=benchmark.name)
    if classified.reason:
        return [_reject_entry(unscored, path, classified.reason)]
    if classified.kind in ("upload", "unknown"):
        return [Entry(unscored, path)]

    result_path = path / RESULT_FILE if path.is_dir() else path
    try:
        if not result_path.is_file():
            is_run = classified.kind == "run"
            raise RelightbenchError("the run is unfinished" if is_run else "not a regular file")
        if not is_trusted and classified.kind == "result":
            raise RelightbenchError(_UNTRUSTED_RESULT)
        results = Result.load_all(result_path)
    except RelightbenchError as error:
        problem = str(error).replace(str(result_path), result_path.name)
        return [_reject_entry(unscored, path, problem)]

    predictions = path / "predictions"
    if not is_trusted:  # An uploaded run is scored again, under the name of its directory.
        training = results[0].training if results else {}
        training = {
            key: value for key, value in training.items() if key not in (*SEED_KEYS, "name")
        }
        return [Entry(replace(unscored, training=training), predictions)]
    has_predictions = classified.kind == "run" and predictions.is_dir() and len(results) == 1
    return [
        Entry(
            result,
            predictions=predictions if has_predictions else None,
            role="reference" if result.training.get("method") in REFERENCE_METHODS else "entry",
            stored=True,
        )
        for result in results
    ]


def _reject_entry(unscored: Result, path: Path, problem: str) -> Entry:
    return Entry(replace(unscored, name=unscored.name or path.resolve().name, problems=[problem]))


@dataclass
class EntryScorer:
    """Scores the entries of one benchmark, and records splits and references in `collection`."""

    options: ScoringOptions
    keywords: ScoringKeywords  # the options that the caller set explicitly
    stack: ExitStack
    collection: EntryCollection
    subset: frozenset[str] = frozenset()  # the names of the only cases to use, if not empty

    @property
    def data(self) -> BenchmarkData:
        """The benchmark's data root."""
        return open_benchmark_data(self.options.benchmark, self.options.data)

    @property
    def names_truth(self) -> bool:
        """Whether the caller said which ground truth the entries must have been scored on."""
        return bool(self.options.truth or self.options.split or self.options.data)

    @cached_property
    def split(self) -> Split:
        """The split that the options name."""
        split = open_split(self.options, self.stack)
        cases = tuple(case for case in split.cases if case.name in self.subset)
        return replace(split, cases=cases) if cases else split

    @cached_property
    def split_signature(self) -> Signature:
        """A signature that identifies the ground truth and the masks of `split`."""
        options = replace(self.options, metrics=("psnr",), custom_metrics=(), diagnostics=False)
        return Signature.parse(compute_signature(self.split, options))

    def score_entries(self, entries: Sequence[Entry], with_reference: bool) -> None:
        """Score the submissions, and the runs whose stored scores do not fit the options."""
        submissions = [entry for entry in entries if entry.predictions and not entry.stored]
        stored_entries = [entry for entry in entries if entry.stored and entry.result.scores]
        for entry in stored_entries:
            self._validate_stored_entry(entry)
        self._replace_results(submissions, self.options, with_reference)
        # A run's signature has shown its split, so weak predictions are not taken for another's.
        benchmark = replace(self.options.benchmark, splits_share_names=False)
        runs = [entry for entry in stored_entries if entry.predictions and not entry.stored]
        self._replace_results(runs, replace(self.options, benchmark=benchmark), with_reference)

    def open_stored_splits(self, entries: Sequence[Entry], with_reference: bool) -> None:
        """Open the split of each stored result, if its data and weights are available."""
        splits = self.collection.splits
        is_named = self.names_truth or not self.data.is_default
        for result in (entry.result for entry in entries if entry.result.scores):
            if (signature := get_comparable_signature(result.signature)) in splits:
                continue
            splits[signature] = None
            with suppress(RelightbenchError):  # The table then says that it has no reference.
                if not is_named and (
                    result.synthetic or not self.data.has_split(self.data.default_split)
                ):
                    continue
                options = replace(
                    self._infer_options(result),
                    diagnostics=self.split.has_inputs and bool(result.diagnostics),
                    progress=False,
                )
                if with_reference:
                    self._score_paths([], options, with_reference=True)
                else:
                    actual_signature = compute_signature(self.split, options)
                    splits[get_comparable_signature(actual_signature)] = self.split

    def mark_private_entries(self, entries: Sequence[Entry]) -> None:
        """Mark the results whose ground truth is private now, whatever was stored with them."""
        for entry in (entry for entry in entries if entry.result.scores):
            split = self.collection.splits.get(get_comparable_signature(entry.result.signature))
            if self.names_truth:
                split = self.split
            if split and split.is_private:
                entry.result = replace(entry.result, private=True)

    def _validate_stored_entry(self, entry: Entry) -> None:
        """Clear `entry.stored` if it does not fit the options; reject it if it cannot be scored."""
        result = entry.result
        mismatches = self._list_option_mismatches(result)
        problem = None
        if self.names_truth or self.options.masks or (mismatches and entry.predictions):
            problem = self._find_truth_mismatch(entry)
            stored_masks = Signature.parse(result.signature).masks
            if not problem and self.split_signature.masks not in ("", stored_masks):
                mismatches.append("other masks" if stored_masks else "no masks")
        if not problem and mismatches and not entry.predictions:
            problem = (
                f"it was scored with {' and '.join(mismatches)}, and holds no predictions that can "
                "be scored as this command asks"
            )
        entry.stored = not (mismatches or problem)
        if problem:
            entry.result = replace(result, scores={}, items=[], problems=[problem])
            entry.predictions = None

    def _find_truth_mismatch(self, entry: Entry) -> str | None:
        """Return a problem unless the stored `entry` was scored on the ground truth of `split`.

        Its predictions are not scored again, because other data may have other inputs under the
        same case names.
        """
        result = entry.result
        is_unavailable = result.synthetic and not self.names_truth and self.data.is_default
        try:
            if not is_unavailable and self.split_signature.truth == _get_truth_hash(result):
                return None
        except RelightbenchError as error:
            return f"its ground truth cannot be checked: {error}"
        problem = (
            f"it was scored with another truth, that of {result.split}, or that truth has changed "
            "since; give that truth with --data, --split or --truth"
        )
        if entry.predictions:
            problem += f", or name {entry.predictions} to score its predictions on this one"
        return problem

    def _list_option_mismatches(self, result: Result) -> list[str]:
        """Describe each explicit option that `result` was not scored with."""
        signature = Signature.parse(result.signature)
        mismatches = [
            f"--{key.replace('_', '-')} {getattr(signature, key)}"
            for key in _VARIANT_OPTIONS
            if key in self.keywords
            and getattr(signature, key) not in (None, getattr(self.options, key))
        ]
        if self.keywords.get("metrics") and self.options.benchmark.task.makes_images:
            has_builtin = set(self.options.metrics) <= result.scores.keys()
            has_custom = all(
                metric.signature in result.signature for metric in self.options.custom_metrics
            )
            if not (has_builtin and has_custom):
                mismatches.append("other metrics")
        return mismatches

    def _infer_options(self, result: Result) -> ScoringOptions:
        """Return the options with the metrics and variants that `result` was scored with."""
        signature = Signature.parse(result.signature)
        variants = {key: getattr(signature, key) for key in _VARIANT_OPTIONS}
        return replace(
            self.options,
            metrics=tuple(key for key in (*IMAGE_METRICS, *SET_METRICS) if key in result.scores),
            **{key: value for key, value in variants.items() if value is not None},
        )

    def _replace_results(
        self, entries: Sequence[Entry], options: ScoringOptions, with_reference: bool
    ) -> None:
        """Score the predictions of `entries`, and keep what is known of how they were made."""
        if not (paths := [entry.predictions for entry in entries if entry.predictions]):
            return
        results = self._score_paths(paths, options, with_reference)
        for entry, result in zip(entries, results, strict=True):
            previous = entry.result
            name = previous.name or result.name
            entry.result = replace(
                result, name=name, training=previous.training, cost=previous.cost
            )
            entry.match = options.match

    def _score_paths(
        self, paths: Sequence[Path], options: ScoringOptions, with_reference: bool
    ) -> list[Result]:
        results = score_submissions(self.split, paths, options, with_reference)
        for result in results:
            self.collection.splits[get_comparable_signature(result.signature)] = self.split
        known_signatures = {entry.result.signature for entry in self.collection.references}
        self.collection.references += [
            Entry(result, role="reference")
            for result in results[len(paths) :]
            if result.scores and result.signature not in known_signatures
        ]
        return results[: len(paths)]
