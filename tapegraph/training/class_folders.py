"""Finds the files of each class in a folder, and keeps a reason for all that it passes over."""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tapegraph.files.pixels import UnreadableError
from tapegraph.opcodes.errors import FileError
from tapegraph.opcodes.tape_data import listing
from tapegraph.runtime.devices import usable_cores

# Archivers, file servers and systems leave these, often with thumbnails or deleted pictures inside.
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_SPLIT_WORDS = {
    word: split
    for split, words in {
        "train": "train training trainset",
        "validation": "val valid validation validate valset dev eval evaluation holdout",
        "test": "test testing testset pred predict prediction inference unlabeled unlabelled",
    }.items()
    for word in words.split()
}
_NAMED_IN_A_NOTE = 5
# Each file that waits for a thread costs kilobytes.
_CHECKED_AT_ONCE = 256


@dataclass
class ClassFolders:
    """``files`` holds each class's, by its folder's name. Both are in the order of their names."""

    root: Path
    files: dict[str, list[Path]] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)

    def leave_out_unreadable(self, check: Callable[[Path], object]) -> None:
        def try_reading(path: Path) -> None:
            try:
                check(path)
            except UnreadableError as error:
                self.left_out[path] = re.sub(r" \(\d+ bytes not processed\)", "", error.reason)
            except FileError as error:
                self.left_out[path] = str(error).rpartition(": ")[2]

        with ThreadPoolExecutor(usable_cores()) as readers:
            for name, paths in self.files.items():
                for start in range(0, len(paths), _CHECKED_AT_ONCE):
                    list(readers.map(try_reading, paths[start : start + _CHECKED_AT_ONCE]))
                self.files[name] = [path for path in paths if path not in self.left_out]

    def notes(self) -> Iterator[str]:
        """A line for each reason, with the count and the first few names."""
        names: dict[str, list[str]] = {}
        for path, reason in sorted(self.left_out.items()):
            names.setdefault(reason, []).append(str(path.relative_to(self.root)))
        for reason, each in names.items():
            yield f"left out {len(each):,} in {self.root} ({reason}): {listing(each, _NAMED_IN_A_NOTE)}"

    def misplaced_root(self, learned: Collection[str]) -> str | None:
        """What to give instead, if the subfolders are a data set's splits, or one folder around the classes."""
        splits = {name: split for name in self.files if (split := _split_named(name))}
        inner = {name: self._subfolders(name) for name in self.files}
        training = [name for name, split in splits.items() if split == "train"]
        # One class may well be called "train", so it takes a second split, or nothing else, to be sure.
        if len(set(splits.values())) > 1 and (
            any(inner[name] for name in splits) or (training and len(splits) == len(self.files))
        ):
            return (
                f"the subfolders {listing(splits)} of {self.root} look like the splits of a data set, and not like "
                f"classes: give --data {self.root / (training or list(splits))[0]}, with a subfolder for each class "
                "(if they are classes, rename them)"
            )
        name = next(iter(self.files), "")
        if len(inner) == 1 and name not in learned and len(inner[name]) > (0 if splits else 1):
            return (
                f"{self.root} has one class, with the subfolders {listing(inner[name])}: give --data {self.root / name}"
            )
        return None

    def _subfolders(self, name: str) -> list[str]:
        """Those of a class, if they hold at least half of its files."""
        places = [path.relative_to(self.root / name).parts for path in self.files[name]]
        nested = [parts[0] for parts in places if len(parts) > 1]
        return list(dict.fromkeys(nested)) if 2 * len(nested) >= len(places) else []


def _split_named(name: str) -> str | None:
    """As in "Train", "val2017", "seg_test" or "trainingSet"."""
    words = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def find_readable(root: Path, check: Callable[[Path], object]) -> tuple[list[Path], list[str]]:
    """All the files in a folder that pass the check, with no regard to classes, and notes on the others."""
    found = find_class_folders(root, take_loose=True)
    found.leave_out_unreadable(check)
    return in_name_order(path for paths in found.files.values() for path in paths), list(found.notes())


def find_class_folders(root: Path, take_loose: bool = False) -> ClassFolders:
    """Every file at any depth, whatever its name. Links are followed, but to no folder that has been read.

    With ``take_loose``, the files outside the subfolders form a class with no name.
    """
    found, seen = ClassFolders(root), set()
    # Folders go in front and links behind, so that a folder belongs to the class in which it really lies.
    waiting: deque[tuple[str, Path]] = deque()
    for path in in_name_order(root.iterdir()):
        if reason := _reason_to_pass_over(path, root):
            found.left_out[path] = reason
        elif path.is_dir():
            found.files[path.name] = []
            waiting.append((path.name, path))
        elif take_loose:
            found.files.setdefault("", []).append(path)
        else:
            found.left_out[path] = "it is in no class's subfolder"
    while waiting:
        name, folder = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen and folder.parent != root:
            found.left_out[folder] = "it leads to a folder that is already read"
            continue
        seen.add(real)
        try:
            entries = in_name_order(folder.iterdir())
        except OSError as error:
            found.left_out[folder], entries = str(error.strerror), []
        for path in entries:
            if reason := _reason_to_pass_over(path, root):
                found.left_out[path] = reason
            elif path.is_dir():
                (waiting.append if path.is_symlink() else waiting.appendleft)((name, path))
            else:
                found.files[name].append(path)
    found.files = {name: in_name_order(paths) for name, paths in found.files.items()}
    return found


def in_name_order(paths: Iterable[Path]) -> list[Path]:
    """Windows compares paths without their case, which would give the classes other numbers there."""
    return sorted(paths, key=lambda path: path.parts)


def _reason_to_pass_over(path: Path, root: Path) -> str | None:
    if path.name.startswith(".") or path.name in _SYSTEM_FOLDERS:
        return "it is hidden, or made by the system"
    if os.path.isfile(path):
        return None
    if not os.path.isdir(path):  # Opening a pipe would wait for ever.
        return "it is a broken link, or neither a file nor a folder"
    if any(inside.resolve().is_relative_to(path.resolve()) for inside in (path.parent, root)):
        return "it is a link that leads back up"
    return None
