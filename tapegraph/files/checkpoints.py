"""Checkpoints as PyTorch's users save them: in shards, or with a wrapper's prefix on every name."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from tapegraph.files.arrays import read_archive
from tapegraph.files.atomic import PathLike, reading
from tapegraph.files.formats import Format, identify
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.tape_data import listing

# torch.compile may wrap any submodule. DataParallel and DistributedDataParallel wrap the whole model.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_PARALLEL = "module."


def read_checkpoint(path: PathLike) -> dict[str, Array]:
    """The arrays of an archive, or of all the shards that an index such as model.safetensors.index.json names."""
    with reading(path) as file:
        index = file.read() if identify(file) is Format.JSON else None
    if index is None:
        return read_archive(path)
    arrays: dict[str, Array] = {}
    for shard, names in _names_by_shard(os.fspath(path), index).items():
        held = read_archive(Path(path).parent / shard)
        if absent := [name for name in names if name not in held]:
            raise FormatError(f"{os.fspath(path)}: the shard {shard!r} does not hold {listing(absent)}")
        arrays |= {name: held[name] for name in names}
    return arrays


def _names_by_shard(path: str, index: bytes) -> dict[str, list[str]]:
    try:
        shards = json.loads(index).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: it is not valid JSON: {error}") from None
    if not (isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
        raise FormatError(f"{path}: it is not the index of a sharded checkpoint: no 'weight_map' names a file for each")
    names: dict[str, list[str]] = {}
    for name, shard in shards.items():
        # Windows has both kinds of separator, and drives.
        place = PureWindowsPath(shard)
        if place.parts != (place.name,) or place.name == ".." or not shard.isprintable():
            raise FormatError(f"{path}: the shard {shard!r} of {name!r} must be the name of a file beside the index")
        names.setdefault(place.name, []).append(name)
    return names


def without_wrappers(given: Mapping[str, Any], known: Collection[str]) -> Mapping[str, Any]:
    """Drops the wrappers' prefixes, but only as far as that makes more names known: a model may have its own."""
    if not all(isinstance(name, str) for name in given):
        return given
    spellings = [list(given), [_COMPILED.sub("", name) for name in given]]
    while given and all(name.startswith(_PARALLEL) for name in spellings[-1]):
        spellings.append([name.removeprefix(_PARALLEL) for name in spellings[-1]])
    distinct = (names for names in spellings if len(set(names)) == len(names))
    best = max(distinct, key=lambda names: sum(name in known for name in names))
    return dict(zip(best, given.values(), strict=True))


def prefix_advice(missing: Sequence[str], extra: Sequence[object]) -> str | None:
    """Says so if the missing names and the extra ones differ only by a prefix, such as Lightning's ``model.``."""
    given = list(map(str, extra))
    for short, long, owner in ((missing, given, "the given names"), (given, missing, "the tape's ids")):
        longer = set(long)
        for prefix in (name.removesuffix(short[0]) for name in long if short and name.endswith(f".{short[0]}")):
            if all(prefix + name in longer for name in short):
                return f"{owner} have the prefix {prefix!r}, and the others do not: rename the weights to match"
    return None
