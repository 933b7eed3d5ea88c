"""Decodes a PTX module's one kernel into the table that machine.c runs. Calls are inlined."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import count

import numpy as np

from tests.emulated.opcodes import C, meaning_of

OPERANDS = 14
OFFSET_FIELD = 7

_STATEMENT = re.compile(r"\s*([{}]|[$\w]+:|[^;]+;)")
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?(\w+)\s*\(([^)]*)\)[^{;]*\{")
_VARIABLE = re.compile(r"\.(?:align (\d+) \.)?[a-z](\d+)\s+([\w$]+)(?:\[(\d+)\])?")
_SPECIALS = {"%tid.x": C.TID, "%ntid.x": C.NTID, "%ctaid.x": C.CTAID_X, "%ctaid.y": C.CTAID_Y}
_SPECIALS |= {"%nctaid.x": C.NCTAID_X, "%nctaid.y": C.NCTAID_Y}


@lru_cache(maxsize=2**16)
def _parse(statement):
    """(guard, opcode, operands, byte offset). Most statements come from a few skeletons, hence the cache."""
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.]+)\s*(.*);", statement, re.S).groups()
    offset = re.search(r"\+(-?\d+)\]", rest)
    operands = re.findall(r"[^\s,{}()\[\]|]+", rest.replace(offset[0], "]") if offset else rest)
    return guard, opcode, operands, int(offset[1]) if offset else 0


def _literal(text):
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.removesuffix("U"), 0)


class Program:
    """``parameters`` has each kernel parameter's (offset, size), and ``tables`` the module's constant arrays."""

    def __init__(self, ptx):
        self.ptx = ptx = re.sub(r"//.*", "", ptx)
        self._functions = {match[3]: match for match in _FUNCTION.finditer(ptx)}
        (entry,) = (match for match in self._functions.values() if match[1] == "entry")
        self.name, self.statements, self.tables = entry[3], [], []
        self.max_threads = int(bound[1]) if (bound := re.search(r"\.maxntid (\d+)", entry[0])) else 1024
        self.space_bytes = {"param": 0, "shared": 0, "local": 0}
        self._rows, self._constants, self._symbols, self._registers = [], {0: ~0}, {}, count(C.SPECIALS)
        self.parameters = [self._reserve("param", text) for text in entry[4].split(",") if text.strip()]
        for declaration in re.findall(r"\.shared \.align.*", ptx):
            self._reserve("shared", declaration)
        for name, values in re.findall(r"^\.global .* (\w+)\[\d+\] = \{(.*)\}", ptx, re.M):
            self._add_table(name, values)
        self._decode_function(entry, {})
        self.code = np.array(self._rows, np.int32)
        self.constants = np.repeat(np.array(list(self._constants), np.uint64), 32)
        self.registers = next(self._registers)

    def _constant(self, value):
        return self._constants.setdefault(value % 2**64, ~len(self._constants))

    def _reserve(self, space, declaration):
        alignment, bits, name, length = _VARIABLE.search(declaration).groups()
        alignment, size = int(alignment or int(bits) // 8), int(bits) // 8 * int(length or 1)
        offset = -(-self.space_bytes[space] // alignment) * alignment
        self.space_bytes[space], self._symbols[name] = offset + size, offset
        return offset, size

    def _add_table(self, name, values):
        content = bytes(map(int, values.split(",")))
        room = np.zeros(len(content) + 32, np.uint8)
        table = room[-room.ctypes.data % 16 :][: -(-len(content) // 16) * 16]
        table[: len(content)] = list(content)
        self.tables.append(table)
        self._symbols[name] = table.ctypes.data

    def _decode_function(self, function, passed):
        """``passed`` holds a callee's parameters, each as its registers by byte offset."""
        scopes, returns = [_Scope(passed)], []
        for match in _STATEMENT.finditer(self.ptx, function.end()):
            statement, scope = match[1], scopes[-1]
            if statement == "{":
                scopes.append(_Scope(scope.names))
            elif statement == "}":
                open_branches = scopes.pop().resolve()
                if not scopes:
                    break
                scopes[-1].branches += open_branches
            elif statement[-1] == ":":
                scope.labels[statement[:-1]] = len(self._rows)
            elif statement[0] == ".":
                self._declare(statement, scope)
            else:
                try:
                    self._decode_instruction(statement, scope, returns if passed else None)
                except (LookupError, ValueError) as error:
                    raise NotImplementedError(f"the emulator does not know: {statement}") from error
        for row in returns:
            row[OFFSET_FIELD] = len(self._rows)

    def _declare(self, statement, scope):
        directive, _, rest = statement.partition(" ")
        if directive == ".reg":
            for name, many in re.findall(r"([%\w]+)(?:<(\d+)>)?\s*[,;]", rest):
                names = [f"{name}{index}" for index in range(int(many))] if many else [name]
                scope.names.update(zip(names, self._registers, strict=False))
        elif directive == ".param":
            scope.names[_VARIABLE.search(rest)[3]] = defaultdict(lambda: next(self._registers))
        elif directive == ".local":
            self._reserve("local", rest)
        elif directive not in (".pragma", ".shared"):
            raise NotImplementedError(f"the emulator does not know: {statement}")

    def _operand(self, text, scope):
        if text in scope.names:
            return scope.names[text]
        if text[0] == "%":
            return _SPECIALS[text]
        return self._constant(self._symbols[text] if text in self._symbols else _literal(text))

    def _decode_instruction(self, statement, scope, returns):
        guard, opcode, texts, offset = _parse(statement)
        if opcode in ("call", "call.uni") and not guard:
            result, name, *arguments = texts
            callee = self._functions[name]
            formals = [match[3] for match in _VARIABLE.finditer(f"{callee[2]}, {callee[4]}")]
            self._decode_function(callee, dict(zip(formals, map(scope.names.get, (result, *arguments)), strict=True)))
            return
        is_return = opcode == "ret" and returns is not None
        meaning = meaning_of("bra" if is_return else opcode)
        operands = [] if meaning.operation == C.BRA else [self._operand(text, scope) for text in texts]
        if any(isinstance(operand, dict) for operand in operands):
            meaning, operands = meaning_of("mov.b64"), [at[offset] if isinstance(at, dict) else at for at in operands]
        elif meaning.operation == C.LD:
            operands.insert(0, operands.pop())
        elif meaning.operation == C.MOV and len(operands) > 2:
            halves = {("mov.b64", 3): C.PACK if statement.rstrip("; ").endswith("}") else C.UNPACK}
            meaning = meaning._replace(operation=halves[opcode, len(operands)])
        elif meaning.operation == C.SHFL and "|" not in statement:
            operands.insert(1, next(self._registers))
        elif meaning.operation == C.BAR and texts != ["0"]:
            raise ValueError("named barriers")
        guards = (scope.names[guard.lstrip("!")], guard[0] == "!") if guard else (0, 0)
        row = [*meaning, offset, *guards, *operands, *[~0] * (OPERANDS - len(operands))]
        if is_return:
            returns.append(row)
        elif meaning.operation == C.BRA:
            scope.branches.append((texts[0], row))
        self._rows.append(row)
        self.statements.append(statement)


class _Scope:
    """A braced block. It sees the names around it, and its own registers and labels hide those."""

    def __init__(self, outer):
        self.names, self.labels, self.branches = dict(outer), {}, []

    def resolve(self):
        """Returns the branches to labels further out."""
        for label, row in self.branches:
            if label in self.labels:
                row[OFFSET_FIELD] = self.labels[label]
        return [(label, row) for label, row in self.branches if label not in self.labels]
