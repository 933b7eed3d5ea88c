"""Examples from a folder of photographs that has a subfolder for each class."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tapegraph.files.photographs import METADATA_KEY, PhotographReader
from tapegraph.files.pixels import UnreadableError
from tapegraph.opcodes.dtypes import INTEGERS, Array
from tapegraph.opcodes.errors import FileError, InputError
from tapegraph.opcodes.tape_data import Declaration, Program, listing
from tapegraph.reports.batches import other_sizes
from tapegraph.training import first_release
from tapegraph.training.class_folders import ClassFolders, find_class_folders
from tapegraph.training.classes import learned_numbers
from tapegraph.training.examples import ArrayColumn, Examples, FileColumn
from tapegraph.training.source import Request, TrainingData


def data_in_folder(folder: Path, request: Request) -> TrainingData:
    """Its tape remembers the class names and the normalisation."""
    photography, resumed = request.photography, request.resumed
    sizes = other_sizes(request.program, request.settings.sizes)
    labelling = _Labelling(*_image_and_label(request.program.with_sizes(sizes)), photography.classes)
    reader, found = photography.reader(labelling.image), find_class_folders(folder)
    misplaced = found.misplaced_root(photography.classes)
    if misplaced and resumed is None:
        raise InputError(misplaced)
    found.leave_out_unreadable(reader.check)
    _check_not_empty(found)
    fingerprint = labelling.examples(found.files, reader).fingerprint()
    if resumed is not None and resumed != fingerprint:
        earlier = first_release.files_by_suffix(folder)
        # The order of the batches and the validation split depend on the count, so a run keeps the files it began with.
        if any(earlier.values()) and resumed == _first_fingerprint(labelling, earlier, reader):
            found, fingerprint = _narrowed(found, earlier), resumed
    classes = labelling.classes(found.files)
    if request.training is not None and photography.classes and classes != photography.classes:
        unknown = [name for name in classes if None in learned_numbers(photography.classes, [name])]
        raise InputError(f"{folder} has the classes {listing(unknown)}, which the training data lacks")
    request.refuse_more_classes(folder, classes)
    paths, tape = [path for paths in found.files.values() for path in paths], request.tape
    return TrainingData(
        replace(labelling.examples(found.files, reader), sizes=sizes),
        fingerprint,
        replace(tape, metadata=tape.metadata | {METADATA_KEY: replace(photography, classes=classes).packed()}),
        paths,
        [*filter(None, [misplaced]), *found.notes()],
        classes,
        lambda index: paths[index].relative_to(folder).as_posix(),
        paths,
    )


@dataclass(frozen=True)
class _Labelling:
    """The two inputs, and the classes that the tape has learned."""

    image: Declaration
    label: Declaration
    learned: tuple[str, ...]

    def classes(self, files: dict[str, list[Path]]) -> tuple[str, ...]:
        return tuple(map(_class_name, files)) if self._learned_numbers(files) is None else self.learned

    def examples(self, files: dict[str, list[Path]], read: Callable[[Path], Array]) -> Examples:
        numbers = self._learned_numbers(files) or list(range(len(files)))
        labels = np.repeat(numbers, [len(paths) for paths in files.values()])
        images = FileColumn([path for paths in files.values() for path in paths], read)
        return Examples({self.image.id: images, self.label.id: ArrayColumn(labels, {0: 1})}, {})

    def _learned_numbers(self, files: dict[str, list[Path]]) -> list[int] | None:
        """A folder that lacks some of the learned classes must not renumber the others."""
        numbers = [each for each in learned_numbers(self.learned, map(_class_name, files)) if each is not None]
        return numbers if len(numbers) == len(files) else None


def _class_name(folder_name: str) -> str:
    """A tape holds UTF-8, so bytes of another encoding are spelled out."""
    return os.fsencode(folder_name).decode(errors="backslashreplace")


def _image_and_label(program: Program) -> tuple[Declaration, Declaration]:
    images = [each for each in program.inputs.values() if len(each.shape) == 4]
    labels = [each for each in program.inputs.values() if len(each.shape) == 1 and each.dtype in INTEGERS]
    if (len(images), len(labels), len(program.inputs)) != (1, 1, 2):
        inputs = ", ".join(f"{name!r} {each.ref.type}" for name, each in program.inputs.items())
        raise InputError(f"a folder gives images and integer labels, but program {program.name!r} takes {inputs}")
    return images[0], labels[0]


def _first_fingerprint(labelling: _Labelling, files: dict[str, list[Path]], reader: PhotographReader) -> int | None:
    try:
        return labelling.examples(files, partial(first_release.read_at_8_bits, reader)).fingerprint()
    except (UnreadableError, FileError):
        return None


def _narrowed(found: ClassFolders, files: dict[str, list[Path]]) -> ClassFolders:
    """To the files that a run began with."""
    kept = {path for paths in files.values() for path in paths}
    if unreadable := sorted(kept & found.left_out.keys()):
        reason = f"{found.left_out[unreadable[0]]}; the run began with it, so replace it with a photograph of its class"
        raise UnreadableError(unreadable[0], reason)
    others = {path: "the run began without it" for paths in found.files.values() for path in paths if path not in kept}
    entered = {folder for path in kept for folder in path.parents}
    still_out = {path: reason for path, reason in found.left_out.items() if path not in entered}
    return ClassFolders(found.root, files, still_out | others)


def _check_not_empty(found: ClassFolders) -> None:
    if not found.files:
        raise InputError(f"{found.root} has no subfolders: put each class's photographs in a subfolder named after it")
    for name, paths in found.files.items():
        if not paths:
            raise InputError("\n".join([f"{found.root / name} holds no photographs", *found.notes()]))
