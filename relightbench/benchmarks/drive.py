"""Paired data sets on Google Drive, which users download by hand in any number of parts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from relightbench.data.cases import Case, Picture, Split, merge_marks
from relightbench.data.maintenance import (
    DataStatus,
    find_damaged_paths,
    format_damage,
    install_files,
    sanitize_file_name,
)
from relightbench.data.matching import sort_naturally
from relightbench.data.naming import ROLE_AND_MASK_SYNONYMS, SPLIT_SYNONYMS
from relightbench.data.root import BenchmarkData, IncompleteTruthError, create_split
from relightbench.data.scenes import Scenes
from relightbench.data.truth import UNUSED_MASKS_NOTE, is_labels_file, select_image_files
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import archives
from relightbench.io.files import File, list_files, open_files
from relightbench.io.locks import lock_directory

FOLDER_URL = "https://drive.google.com/drive/folders/{}"
FILE_URL = "https://drive.google.com/file/d/{}/view"
_PAIR_ROLES = ("input", "truth")


@dataclass(frozen=True)
class Member:
    """An image of the data set.

    Attributes:
        file: Its file.
        split: Its split, or "" if its path states none.
        role: "input", "truth" or "mask", or "" if it is none of these.
        name: The name of its case. A ground truth may have the name of a whole scene.
        scene: The name of the ground truth of an input, where that is not `name`.
        directories: The names of the directories above it, from the data root or archive down.
    """

    file: File
    split: str
    role: str
    name: str
    scene: str = ""
    directories: Sequence[str] = ()


@dataclass
class _Listing:
    """The cases of a split, and what is wrong with it."""

    cases: list[Case] = field(default_factory=list)
    missing_inputs: list[str] = field(default_factory=list)
    missing_truths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def describe_gaps(self) -> list[str]:
        gaps = {"input": self.missing_inputs, "truth": self.missing_truths}
        return [
            f"the {role} is missing for {format_truncated_list(names, 20)}"
            for role, names in gaps.items()
            if names
        ]


class DriveData(BenchmarkData):
    """Finds images at any depth, by their names and the words in their directories' names.

    Attributes:
        links: For each split, a description and URL of each download.
        expected_counts: The number of cases that the owners or others report for each split.
    """

    links: ClassVar[Mapping[str, Mapping[str, str]]]
    expected_counts: ClassVar[Mapping[str, int]]

    def identify_member(self, member: Member) -> Member:
        """Refine the name and role that the directories gave `member`, by its file name."""
        return member

    def get_import_directory(self, member: Member) -> str:
        """Return the relative directory into which `data import` copies `member`."""
        return f"{member.split}/{member.role}"

    def is_shared(self, member: Member) -> bool:
        """Return whether `member` is a ground truth for any split that lacks its own."""
        return False

    def list_absent_names(self, names: Sequence[str]) -> list[str]:
        """Return the cases that a split must have besides `names`, judging by their numbering."""
        return []

    def group_scenes(self, split: Split) -> Split:
        """Return a split that is to be scored, with the scenes that only its pixels reveal."""
        return split

    @property
    def path(self) -> Path:
        """The download directory, else a directory named after the data set, else the root."""
        if super().path == self.root_directory:
            directories = {
                re.sub(r"[^a-z0-9]", "", directory.name.lower().replace("+", "plus")): directory
                for directory in sorted(self.root_directory.glob("*/"), reverse=True)
            }
            # The full name comes first, because WSRD is an earlier data set than WSRD+.
            for name in (self.dataset_name.replace("-", ""), self.dataset_name.partition("-")[0]):
                if name in directories:
                    return directories[name]
        return super().path

    @cached_property
    def _files(self) -> list[File]:
        return list_files(self.path)

    @cached_property
    def _members(self) -> list[Member]:
        return self._identify_files(self._files, self.path.resolve().name)

    def _identify_files(
        self, files: Sequence[File], root_name: str, split: str = "", role: str = ""
    ) -> list[Member]:
        """Return the images among `files`. `split` and `role` are for paths that state none.

        Raises:
            RelightbenchError: If a path states another split or role than the given one.
        """
        members = []
        for file in select_image_files(files):
            directories = [*root_name.split("/"), *file.path.split("/")[:-1]]
            own_directories = directories[root_name.count("/") :]
            _reject_contradiction(file, own_directories, "split", split, SPLIT_SYNONYMS)
            _reject_contradiction(file, own_directories, "role", role, ROLE_AND_MASK_SYNONYMS)
            member = Member(
                file,
                split=split or _find_nearest_word(directories, SPLIT_SYNONYMS),
                role=role or _find_nearest_word(directories, ROLE_AND_MASK_SYNONYMS),
                name=file.stem,
                directories=directories,
            )
            members.append(member if member.role == "mask" else self.identify_member(member))
        return members

    # Splits

    def get_expected_split(self, name: str | None, stems: Sequence[str]) -> Split:
        split = self._list_split(name or self.default_split)
        # Predictions have the size of the input, unless the protocol fixes one.
        cases = (
            Case(case.name, input=None if self.benchmark.size else case.input or case.truth)
            for case in split.cases
        )
        return replace(split, cases=tuple(cases))

    def _load_split(self, name: str) -> Split:
        split = self._list_split(name)
        if not split.cases[0].truth:
            raise RelightbenchError(
                f"the truth of the {split.name} split is private. Score --split "
                f"{self.default_split}, or check a submission with `relightbench validate`."
            )
        return split if split.name == "train" else self.group_scenes(split)

    def _list_split(self, name: str) -> Split:
        name = self._parse_split_name(name)
        listing = self._list_cases(self._members, name)
        if gaps := listing.describe_gaps():
            raise IncompleteTruthError(
                f"in the {name} split in {self.path}, {', and '.join(gaps)}; run\n"
                f"  {self.get_repair_command(name)}"
            )
        if not listing.cases:
            raise RelightbenchError(
                "; ".join([f"{self.path} holds no {name} cases", *listing.notes, "run\n"])
                + f"  {self.get_repair_command(name)}"
            )
        notes = (*listing.notes, *self._compare_count(name, listing))
        split = replace(create_split(name, listing.cases), notes=notes)
        return self._apply_origins(split, self._files, self.path.resolve().name, name)

    def _apply_origins(
        self, split: Split, files: Sequence[File], root_name: str, split_name: str
    ) -> Split:
        """Return `split` with the marks in each `labels.csv` whose path states no other split."""
        marks = [
            self.benchmark.lighting.read_labels(file).mark
            for file in filter(is_labels_file, files)
            if _find_nearest_word([root_name, *file.path.split("/")[:-1]], SPLIT_SYNONYMS)
            in ("", split_name)
        ]
        return replace(split, mark=merge_marks(split.mark, *marks))

    def _read_truth(self, truth: Path, name: str, stack: ExitStack) -> Split:
        files = stack.enter_context(open_files(truth))
        members = self._identify_files(files, name)
        splits = {member.split for member in members if member.role == "input"}
        if not splits and any(member.scene for member in members):
            raise RelightbenchError(
                f"{truth} holds one truth for each scene, and only the inputs tell the cases; give "
                "the directory that holds both as --truth or --data"
            )
        if not splits or all(member.role != "truth" for member in members):
            return self.group_scenes(super()._read_truth(truth, name, stack))
        if len(splits) > 1:
            raise RelightbenchError(
                f"{truth} holds several splits; give it as --data, and choose one with --split"
            )
        split_name = splits.pop()
        listing = self._list_cases(members, split_name)
        if gaps := listing.describe_gaps():
            raise RelightbenchError(f"in {truth}, {', and '.join(gaps)}")
        split = replace(create_split(name, listing.cases), notes=tuple(listing.notes))
        return self.group_scenes(self._apply_origins(split, files, name, split_name))

    def _parse_split_name(self, name: str) -> str:
        split = SPLIT_SYNONYMS.get(name.lower(), name)
        self._require_split_name(split)
        return split

    def _list_cases(self, members: Sequence[Member], split: str) -> _Listing:
        own = [member for member in members if member.split == split]
        inputs = _index_members([member for member in own if member.role == "input"])
        own_truths = _index_members([member for member in own if member.role == "truth"])
        truths = _index_members(list(filter(self.is_shared, members))) | own_truths
        listing = _Listing(notes=self._describe_unused(members, split))
        used = set()
        for name, member in inputs.items():
            truth = truths.get(member.scene or name)
            used.add(member.scene or name)
            if truth is None and (own_truths or split not in self.benchmark.private_splits):
                listing.missing_truths.append(name)
            listing.cases.append(self._create_case(name, member, truth))
        for name in sort_naturally(own_truths.keys() - used):
            # Scoring needs no inputs, unless they define the cases of a scene.
            if inputs or split == "train" or own_truths[name].scene:
                listing.missing_inputs.append(name)
            else:
                listing.cases.append(self._create_case(name, None, own_truths[name]))
        return listing

    def _create_case(self, name: str, source: Member | None, truth: Member | None) -> Case:
        return Case(
            name,
            truth=Picture(truth.file, self.benchmark.transform) if truth else None,
            input=Picture(source.file, self.benchmark.transform) if source else None,
            # The splits may number their scenes independently.
            scene=f"{source.split}/{source.scene}".lstrip("/") if source and source.scene else None,
        )

    def _describe_unused(self, members: Sequence[Member], split: str) -> list[str]:
        notes = []
        unknown = []
        unassigned = []
        for member in members:
            if member.split == split and member.role == "mask":
                notes = [UNUSED_MASKS_NOTE]
            elif member.split == split and member.role not in _PAIR_ROLES:
                unknown.append(member.file.path)
            elif split and not member.split and member.role and not self.is_shared(member):
                unassigned.append(member.file.path)
        if unknown:
            paths = format_truncated_list(unknown, 3)
            notes.append(f"{paths} were not used, as their paths state neither input nor truth")
        if unassigned:
            paths = format_truncated_list(unassigned, 3)
            notes.append(f"{paths} were not used, as no directory above them names a split")
        return notes

    def _compare_count(self, split: str, listing: _Listing) -> list[str]:
        remarks = []
        names = [case.name for case in listing.cases] + listing.missing_inputs
        if absent := self.list_absent_names(names):
            remarks.append(f"the {split} cases {format_truncated_list(absent, 20)} are missing")
        count = len(listing.cases)
        if count != (expected := self.expected_counts.get(split, count)):
            remarks.append(
                f"the case count of {split} is {count:,}, where {expected:,} is reported"
            )
        return remarks

    def count_full_training_scenes(self) -> int | None:
        return self.expected_counts.get("train")

    def _get_official_name(self, scenes: Scenes) -> str:
        return self.benchmark.title if self.path == self.download_directory else ""

    # Downloads and status

    def has_split(self, split: str) -> bool:
        return any(member.split == split and member.role in _PAIR_ROLES for member in self._members)

    def list_local_splits(self) -> list[str]:
        if self.path == self.root_directory:  # Another data set's files could be taken for these.
            return []
        return list(filter(self.has_split, self.benchmark.splits))

    def download_split(self, split: str, verify: bool = False) -> Iterator[str]:
        split = self._parse_split_name(split)
        if split not in self.links:
            raise RelightbenchError(
                f"no address is known for the {split} split of {self.benchmark.title}; "
                "`relightbench data import` takes it if you have it"
            )
        yield f"Download the {split} split of {self.benchmark.title} by hand from Google Drive:"
        yield from (f"  {description}: {url}" for description, url in self.links[split].items())
        command = self.get_repair_command(split).replace("download", "import ZIP_OR_DIR...", 1)
        if len(self.links[split]) == 1:  # One folder holds several splits, which its paths name.
            command = command.replace(f" --split {split}", "", 1)
        yield f"Then import all its parts, zipped or not:\n  {command}"

    def import_source(self, source: Path) -> Iterator[str]:
        return self.import_source_as(source, None, None)

    def import_source_as(self, source: Path, split: str | None, role: str | None) -> Iterator[str]:
        split = self._parse_split_name(split) if split else ""
        root_name = source.resolve().name
        sources = {}
        files = list_files(source) if source.is_dir() else []
        for file in files:
            if file.suffix == ".zip":
                sources[file.disk_path] = f"{root_name}/{file.path}"
        if not sources or select_image_files(files):
            sources[source] = root_name
        with lock_directory(self.download_directory, wait=True):
            for path, name in sources.items():
                with open_files(path, archives.MAX_UNPACKED_BYTES) as files:
                    members = self._identify_files(files, name, split, role or "")
                    yield from self._install_members(members, path)
        for name in ("_files", "_members"):
            vars(self).pop(name, None)

    def _install_members(self, members: Sequence[Member], source: Path) -> Iterator[str]:
        usable = [member for member in members if member.role in _PAIR_ROLES]
        if not usable:
            raise RelightbenchError(
                f"no path in {source.name} states an input or truth of {self.benchmark.title}; "
                "if it holds only one of those, add --role input or --role truth"
            )
        for member in usable:
            if member.split not in self.benchmark.splits and not self.is_shared(member):
                raise RelightbenchError(
                    f"the path of {member.file.path} in {source.name} states no split of "
                    f"{self.benchmark.title}; add --split {' or '.join(self.benchmark.splits)}"
                )
        destinations: dict[str, File] = {}
        for member in usable:
            path = f"{self.get_import_directory(member)}/{sanitize_file_name(member.file.name)}"
            _require_same_content(destinations.setdefault(path, member.file), member.file)
        install_files(destinations, source, self.download_directory, self.progress)
        if source.is_file():
            archives.record_archive_hash(source, self.download_directory)
        for directory, count in Counter(map(self.get_import_directory, usable)).items():
            yield f"{source.name}: {self.download_directory / directory} ({count:,})"
        if skipped := [member.file.path for member in members if member.role not in _PAIR_ROLES]:
            yield f"{source.name}: not imported: {format_truncated_list(skipped)}"

    def get_status(self, verify: bool = False) -> DataStatus:
        rows = []
        repair_commands = []
        for split in self.benchmark.splits:
            listing = self._list_cases(self._members, split)
            files = [picture.file for picture in Scenes.from_cases(listing.cases).list_pictures()]
            damaged = find_damaged_paths(list(dict.fromkeys(files)), decode=verify)
            faults = listing.describe_gaps() + ([format_damage(damaged)] if damaged else [])
            if not listing.cases and not faults:
                faults.append("absent")
            elif listing.cases and not listing.cases[0].input:
                faults.append("the inputs are absent; only scoring works without them")
            remarks = self._compare_count(split, listing) if listing.cases else []
            state = "; ".join([*(faults or ["ok"]), *remarks, *listing.notes])
            rows.append([split, f"{len(listing.cases):,}", state])
            if faults and split in self.links:
                repair_commands.append(self.get_repair_command(split))
        title = f"{self.path} ({self.benchmark.title})"
        return DataStatus(title, ["Split", "Cases", "State"], rows, repair_commands)


def _find_nearest_word(directories: Sequence[str], synonyms: Mapping[str, str]) -> str:
    """Return the meaning in `synonyms` that the last directory to state exactly one has."""
    for directory in reversed(directories):
        text = re.sub(r"(?i)ground[_ -]?truth", "gt", directory)
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
        meanings = {synonyms[word.lower()] for word in words if word.lower() in synonyms}
        if len(meanings) == 1:
            return meanings.pop()
    return ""


def _reject_contradiction(
    file: File, directories: Sequence[str], option: str, value: str, synonyms: Mapping[str, str]
) -> None:
    if value and (stated := _find_nearest_word(directories, synonyms)) not in ("", value):
        raise RelightbenchError(
            f"{'/'.join([*directories, file.name])} states the {option} {stated}, but --{option} "
            f"is {value}; import it without --{option}, or rename the directory or zip"
        )


def _index_members(members: Sequence[Member]) -> dict[str, Member]:
    """Return `members` by name, in name order. Copies, as from unzipping twice, count once."""
    groups = defaultdict(list)
    for member in members:
        groups[member.name].append(member)
    for first, *others in groups.values():
        for other in others:
            _require_same_content(first.file, other.file)
    return {name: groups[name][0] for name in sort_naturally(groups)}


def _require_same_content(first: File, second: File) -> None:
    if first is not second and (first.size != second.size or first.read() != second.read()):
        raise RelightbenchError(
            f"{first.path} and {second.path} differ and stand for the same image; keep one"
        )
