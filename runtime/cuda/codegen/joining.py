"""Makes one kernel of several, for steps that share a launch.

Each block looks up its step in a table (see ``planning/batching.py``), and runs that step's kernel as a block of the
step's own grid. So a member's PTX only has to read its parameters and its place in the grid from the table.
"""

import re
from collections.abc import Sequence

from tapegraph.runtime.cuda.codegen.inlining import DEFINITION, ENTRY
from tapegraph.runtime.cuda.specs import JOINED_ROW_WORDS, JoinedKernel, Kernel

_SHARED = re.compile(r"^(?:\.visible )?\.shared .* (\w+)\[\d+\];", re.MULTILINE)
_PROLOGUE = f"""
.reg .u64 %table, %row;
.reg .b32 %record, %block_x, %block_y, %member;
.reg .pred %other;
ld.param.u64 %table, [table];
cvta.to.global.u64 %table, %table;
mov.u32 %block_x, %ctaid.x;
mad.wide.u32 %row, %block_x, {4 * JOINED_ROW_WORDS}, %table;
ld.global.nc.v4.u32 {{%record, %block_x, %block_y, %member}}, [%row];
cvt.u64.u32 %row, %record;
add.u64 %table, %table, %row;"""


def join_kernels(kernel: JoinedKernel, modules: Sequence[str]) -> str:
    """``modules`` has each member's PTX, with its slots' arguments at ``%table``."""
    templates = [member.template for member in kernel.members]
    definitions: dict[str, None] = {}
    bodies = []
    for number, (member, module) in enumerate(zip(kernel.members, modules, strict=True)):
        # A block runs one member, so those of one template share their arrays. Other templates may use the same names.
        for name in _SHARED.findall(module):
            module = re.sub(rf"\b{name}\b", f"{name}_of_{templates.index(member.template)}", module)
        entry = ENTRY.search(module)
        assert entry is not None
        head = module[: entry.start()]
        definitions |= dict.fromkeys([*(each[0] for each in _SHARED.finditer(head)), *DEFINITION.findall(head)])
        bodies += [
            f"setp.ne.u32 %other, %member, {number};",
            f"@%other bra $after_member{number};",
            "{" + _reading_the_table(member, module[entry.end() :]),
            f"$after_member{number}:",
        ]
    header = re.findall(r"^\.(?:version|target|address_size) .*", modules[0], re.MULTILINE)
    bounds = f".maxntid {kernel.template.threads}, 1, 1\n.minnctapersm {kernel.template.resident_blocks}"
    start = f".visible .entry {kernel.name}(.param .u64 table)\n{bounds}\n{{"
    return "\n".join([*header, *definitions, start, _PROLOGUE, *bodies, "ret;", "}", ""])


def _reading_the_table(member: Kernel, body: str) -> str:
    grid = sum(slot.nbytes for slot in member.slots)

    def load(kind_and_target: str, cell: int) -> str:
        return f"ld.global.nc{kind_and_target} [%table+{grid + 8 * cell}]"

    body = re.sub(rf"ld\.param(\S+\s+\S+) \[{member.name}_param_(\d+)\]", lambda at: load(at[1], 2 + int(at[2])), body)
    body = re.sub(r"mov(\S+\s+\S+) %nctaid\.([xy])", lambda at: load(at[1], "xy".index(at[2])), body)
    return re.sub(r"%ctaid\.([xy])", r"%block_\1", body)
