"""Writes docs/opcodes.md from the opcodes' declarations: ``python -m tests.opcodes.reference``."""

import inspect
from itertools import groupby
from pathlib import Path

import tapegraph as tg
from tapegraph.opcodes.instruction import OPCODES

PAGE = Path(__file__).parents[2] / "docs" / "opcodes.md"
PARTS = {"native": "tapegraph's opcodes", "dart": "flutter_ml's opcodes"}
INTRODUCTION = """\
# Opcodes

This page lists all {count} opcodes, with their operands and meanings. Use it to read the listing of
`tapegraph inspect`, or with [format.md](format.md) to encode and decode commands. Numbers below 4096 belong to the Dart
package flutter_ml and keep its meanings, [mistakes included](dart.md#known-mistakes).

A command is an opcode's number and then its operands. `a + b` records `ADD_ND`, whose row below gives the number 4200
and the operands `a:r b:r y:w`. So its command holds the ids of two tensors that it reads, and of one that it writes:

```python
import tapegraph as tg

tape = tg.Tape()
with tape.record("add"):
    tape.output("sum", tape.input("a", (2,)) + tape.input("b", (2,)))
command = bytes(tape.commands("add"))
print(int.from_bytes(command[:4], "little"), command[4:])
```

It prints:

```text
4200 b'\\x01\\x00a\\x01\\x00b\\x07\\x00t_gpu_0'
```

Each id follows its length, in two bytes. The tables list operands in the order in which they are encoded, as
`name:kind`. `dx` is the gradient of `x`.

| Kind | Operand |
| --- | --- |
| `r`, `w` | the id of a tensor that is read, or overwritten |
| `+`, `rw` | the id of a tensor that is added to, or read and rewritten |
| `r?`, `+?`, `rw?` | an id that may be empty, which means absent |
| `i32`, `i64`, `f32`, `f64`, `bool` | a number or a flag |
| `size` | two `i64` values, `a` and `b`, that stand for `a * batch + b` |
| `list-KIND` | an `i32` count, and then that many of `KIND` |

`python -m tests.opcodes.reference` writes this page from the declarations under `opcodes/`, so change those
and not the page.
"""


def row(kind):
    operands = " ".join(f"{name}:{wire}" for name, wire in kind.wires.items())
    meaning = " ".join(kind.__doc__.replace("``", "`").replace("|", r"\|").split())
    return f"| {kind.number} | {kind.name} | `{operands}` | {meaning} |"


def page():
    lines = [INTRODUCTION.format(count=len(tg.Op))]
    for part, title in PARTS.items():
        kinds = [OPCODES[op] for op in tg.Op if OPCODES[op].__module__.split(".")[-2] == part]
        modules = list(dict.fromkeys(map(inspect.getmodule, kinds)))
        kinds.sort(key=lambda kind: modules.index(inspect.getmodule(kind)))
        lines += [f"## {title}", ""]
        for module, members in groupby(kinds, inspect.getmodule):
            lines += [f"### {module.__name__.split('.')[-1].replace('_', ' ').capitalize()}", ""]
            lines += [module.__doc__.split("\n\n")[0].strip().replace("``", "`"), ""]
            lines += ["| Number | Name | Operands | Meaning |", "| ---: | --- | --- | --- |", *map(row, members), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
