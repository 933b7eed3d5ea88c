"""Examples from a folder of photographs and a folder of their masks, paired by name."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tapegraph.files.distortion import Distortion
from tapegraph.files.photographs import METADATA_KEY
from tapegraph.files.pixels import read_mask, upright_size
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Declaration, Program, listing
from tapegraph.reports.batches import other_sizes
from tapegraph.training.class_folders import find_readable
from tapegraph.training.examples import Examples, FileColumn
from tapegraph.training.source import Request, TrainingData

WHITE = 255
# A mask may be stored smaller than its photograph, with its sizes rounded.
_PROPORTIONS_TOLERANCE = 0.02


def data_in_pairs(folders: Mapping[str, Path], request: Request) -> TrainingData:
    """``folders`` are by their inputs' names. Every file is read once, so that no fault waits for its step."""
    sizes = other_sizes(request.program, request.settings.sizes)
    image, mask = _image_and_mask(request.program.with_sizes(sizes), folders)
    reader, root = request.photography.reader(image), folders[image.id]
    shapes: dict[Path, tuple[int, ...]] = {}
    # For each value in the masks, the files that have it.
    holders: dict[int, list[Path]] = {}

    def check_photograph(path: Path) -> None:
        reader.check(path)
        shapes[path] = upright_size(path)

    def check_mask(path: Path) -> None:
        shapes[path] = (labels := read_mask(path)).shape
        for value in np.unique(labels):
            holders.setdefault(int(value), []).append(path)

    photographs, notes = find_readable(root, check_photograph)
    masks, more_notes = find_readable(folders[mask.id], check_mask)
    notes += more_notes
    masks = _partners({root: photographs, folders[mask.id]: masks}, notes)
    for pair in zip(photographs, masks, strict=True):
        (rows, columns), (mask_rows, mask_columns) = map(shapes.__getitem__, pair)
        if not math.isclose(columns / rows, mask_columns / mask_rows, rel_tol=_PROPORTIONS_TOLERANCE):
            raise InputError(f"{pair[0]} is {columns}x{rows}, but its mask {pair[1]} is {mask_columns}x{mask_rows}")
    white = _meaning_of_white(request, set(holders))
    _check_values(request, mask, holders, white)
    if WHITE in holders and white != WHITE and request.training is None:
        notes.append(
            f"in the masks, {WHITE} " + ("is class 1, as they hold only 0 besides" if white == 1 else "is ignored")
        )
    loss, tape = request.class_loss, request.tape
    proportions = (reader.columns or 1) / (reader.rows or 1)
    mask_reader = _MaskReader(mask, proportions, white, 0 if loss is None else loss.ignore_index)
    examples = Examples({image.id: FileColumn(photographs, reader), mask.id: FileColumn(masks, mask_reader)}, {}, sizes)
    return TrainingData(
        examples,
        examples.fingerprint(),
        replace(tape, metadata=tape.metadata | {METADATA_KEY: request.photography.packed()}),
        photographs + masks,
        notes,
        name_of=lambda index: photographs[index].relative_to(root).as_posix(),
        mask_white=white,
    )


@dataclass(frozen=True)
class _MaskReader:
    """``proportions`` are the image input's, whose crop a mask shares. ``fill`` labels the corners of a turned mask."""

    target: Declaration
    proportions: float
    white: int
    fill: int

    def __call__(self, path: Path, distortion: Distortion | None = None) -> Array:
        labels, shape = read_mask(path).astype(np.int32), [int(size) for size in self.target.shape[1:]]
        labels[labels == WHITE] = self.white
        rows, columns = shape[1:] if len(shape) == 3 and shape[0] == 1 else shape[:2]
        placed = (distortion or Distortion()).placed_labels(labels, rows, columns, self.proportions, self.fill)
        return placed.astype(self.target.dtype).reshape(shape)


def _image_and_mask(program: Program, folders: Mapping[str, Path]) -> tuple[Declaration, Declaration]:
    # Of two that could be either, the mask is `y` or the later.
    inputs = sorted(
        program.inputs.values(), key=lambda each: (each.dtype not in FLOATS, -len(each.shape), each.id == "y")
    )
    if len(inputs) == 2 and len(inputs[0].shape) == 4 and folders.keys() == program.inputs.keys():
        image, mask = inputs
        if len(mask.shape) == 3 or (len(mask.shape) == 4 and 1 in (mask.shape[1], mask.shape[3])):
            return image, mask
    taken = ", ".join(f"{name!r} {each.ref.type}" for name, each in program.inputs.items())
    raise InputError(
        f"the folders for {listing(folders)} must be one of images and one of masks (batch, rows, columns), "
        f"but program {program.name!r} takes {taken}"
    )


def _partners(files: Mapping[Path, list[Path]], notes: list[str]) -> list[Path]:
    """The second folder's files, in the order of the first's."""
    if len(files) < 2:
        raise InputError(f"the photographs and their masks need a folder each, and both are in {next(iter(files))}")
    (first, photographs), (second, masks) = ((root, _by_stem(root, paths)) for root, paths in files.items())
    problems = [
        f"{root} has no file for {listing([str(path) for stem, path in own.items() if stem not in others])}"
        for root, own, others in ((second, photographs, masks), (first, masks, photographs))
        if own.keys() - others.keys()
    ]
    if problems:
        raise InputError(
            "\n".join([*problems, "a photograph and its mask need one name, but for the extension", *notes])
        )
    return [masks[stem] for stem in photographs]


def _by_stem(root: Path, paths: list[Path]) -> dict[str, Path]:
    stems: dict[str, Path] = {}
    for path in paths:
        stem = unicodedata.normalize("NFC", path.relative_to(root).with_suffix("").as_posix())
        if stems.setdefault(stem, path) != path:
            raise InputError(f"{stems[stem]} and {path} differ only in their extensions, so they cannot be paired")
    return stems


def _meaning_of_white(request: Request, values: set[int]) -> int:
    """Black and white masks have two classes. Among class numbers, 255 marks what to ignore, as in Pascal VOC."""
    loss, scored = request.class_loss, request.scored_classes
    if request.training is not None and request.training.mask_white is not None:
        return request.training.mask_white
    if (loss is not None and loss.ignore_index == WHITE) or (scored or 0) > WHITE:
        return WHITE
    if values <= {0, WHITE}:
        return 1
    return WHITE if loss is None else loss.ignore_index


def _check_values(request: Request, mask: Declaration, holders: Mapping[int, list[Path]], white: int) -> None:
    loss, count = request.class_loss, 2 if mask.dtype in FLOATS else request.scored_classes
    for value in sorted(holders, reverse=True) if count is not None else ():
        label = white if value == WHITE else value
        if count is not None and not 0 <= label < count and (loss is None or label != loss.ignore_index):
            rule = f"the network scores the classes 0 to {count - 1}"
            if mask.dtype in FLOATS:
                rule = f"the float input {mask.id!r} takes masks of 0 and 1, or of 0 and {WHITE}"
            raise InputError(f"the mask {min(holders[value])} holds the value {value}, but {rule}")
