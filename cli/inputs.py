"""Reads the files that ``-i`` and ``--data`` name, and sorts their arrays into inputs and persistent tensors."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tapegraph.cli.output import note
from tapegraph.files.arrays import Archive, open_arrays
from tapegraph.files.atomic import reading
from tapegraph.files.formats import Format, identify
from tapegraph.files.photographs import Photography
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import Declaration, Program, TapeData, listing
from tapegraph.session import Session


@dataclass
class Given:
    inputs: dict[str, Array] = field(default_factory=dict)
    persistent: dict[str, Array] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    has_photograph: bool = False
    notes: list[str] = field(default_factory=list)

    def inputs_of(self, program: Program) -> dict[str, Array]:
        return {name: self.inputs[name] for name in program.inputs}

    def write_persistent(self, session: Session) -> None:
        for tensor_id, value in self.persistent.items():
            session.write(tensor_id, value)


def read_inputs(
    options: Sequence[str], data: TapeData, programs: Sequence[Program], photography: Photography | None = None
) -> Given:
    """What ``-i`` gives to these programs, and to the tape's persistent tensors."""
    declared = {name: tensor for program in programs for name, tensor in program.inputs.items()}
    given = _Reader("-i", declared, data.tensors, photography or Photography.of(data)).read(options)
    for message in given.notes:
        note(message)
    return given


def read_training_arrays(flag: str, options: Sequence[str], program: Program) -> Given:
    """Its notes are left for the caller to show."""
    return _Reader(flag, program.inputs, (), None).read(options)


@dataclass(frozen=True)
class _Reader:
    flag: str
    declared: dict[str, Declaration]
    persistent: Collection[str]
    photography: Photography | None

    def read(self, options: Sequence[str]) -> Given:
        """Where a name is given twice, the later option counts."""
        given = Given()
        # For each archive, whether any option has used each of its keys.
        used: dict[Path, dict[str, bool]] = {}
        for name, path in map(name_and_path, options):
            if name is not None and not self._knows(name):
                raise InputError(f"{self.flag}: unknown name {name!r}; the inputs are {listing(self.declared)}")
            given.paths.append(path)
            if self.photography is not None and _is_photograph(path):
                arrays = self._photograph(self.photography, self._name_for(name, path), path)
                given.has_photograph = True
            else:
                arrays = self._arrays(name, path, used.setdefault(path, {}))
            for key, array in arrays.items():
                (given.inputs if key in self.declared else given.persistent)[key] = array
        for path, keys in used.items():
            if unused := [key for key, is_used in keys.items() if not is_used]:
                given.notes.append(f"not used from {path}: {listing(unused)}")
        if missing := [each for each in self.declared.values() if each.id not in given.inputs]:
            needed = ", ".join(f"{each.id!r} {each.ref.type}" for each in missing)
            advice = f"give {self.flag} {missing[0].id}=FILE.npy, or put it in an archive"
            raise InputError("\n".join([f"missing input {needed}: {advice}", *given.notes]))
        return given

    def _knows(self, name: str) -> bool:
        return name in self.declared or name in self.persistent

    def _name_for(self, name: str | None, path: Path) -> str:
        if name is None and len(self.declared) != 1:
            raise InputError(
                f"say what {path} is for, with {self.flag} NAME={path}; the inputs are {listing(self.declared)}"
            )
        return next(iter(self.declared)) if name is None else name

    def _photograph(self, photography: Photography, name: str, path: Path) -> dict[str, Array]:
        if name not in self.declared:
            raise InputError(f"{path} is a photograph, and {name!r} is not an input")
        image = photography.reader(self.declared[name])(path)
        return {name: image[None] if len(self.declared[name].shape) > image.ndim else image}

    def _arrays(self, name: str | None, path: Path, used: dict[str, bool]) -> dict[str, Array]:
        with open_arrays(path) as content:
            if not isinstance(content, Archive):
                return {self._name_for(name, path): content}
            keys = self._keys_by_name(name, path, content)
            taken = set(keys.values())
            used.update({key: key in taken or used.get(key, False) for key in content})
            return {target: content[key] for target, key in keys.items()}

    def _keys_by_name(self, name: str | None, path: Path, keys: Collection[str]) -> dict[str, str]:
        if name is not None:
            if name not in keys and len(keys) != 1:
                raise InputError(f"{path} has no array {name!r}: it has {listing(keys)}")
            return {name: name if name in keys else next(iter(keys))}
        if not any(map(self._knows, keys)):
            raise InputError(f"{path} holds {listing(keys)}, but the inputs are {listing(self.declared)}")
        return {key: key for key in keys if self._knows(key)}


def name_and_path(option: str) -> tuple[str | None, Path]:
    """Both may hold an equals sign, so what exists decides."""
    if "=" not in option or os.path.exists(option):
        return None, Path(option)
    # A shell leaves the tilde in NAME=~/FILE alone.
    cuts = [(option[:at], os.path.expanduser(option[at + 1 :])) for at, each in enumerate(option) if each == "="]
    name, path = next((cut for cut in cuts if os.path.exists(cut[1])), cuts[0])
    return name, Path(path)


def _is_photograph(path: Path) -> bool:
    with reading(path) as file:
        return identify(file) is Format.PHOTOGRAPH
