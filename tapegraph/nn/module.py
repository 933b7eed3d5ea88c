"""The base of all layers."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, Self, TypeVar

from tapegraph.arguments import as_dtype
from tapegraph.nn.parameter import Buffer, ModuleTensor, Parameter
from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.recorder import active_recorder
from tapegraph.tape_builder import check_name
from tapegraph.tensor import conversion_type

Member = TypeVar("Member")

_CALLER: ContextVar[tuple[str, ...]] = ContextVar("the path of the module being called", default=())


class Module:
    """A layer, or a network of them. Keep modules, parameters and buffers in attributes, and write ``forward``."""

    training = True
    # The parts of its name on the tape.
    _path: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TapeError(f"{type(self).__name__} has no forward method, so it cannot be called")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Record ``forward``, in a scope of the module's name."""
        scopes = active_recorder(f"a call of {type(self).__name__}").builder.scopes
        depth, caller = len(scopes), _CALLER.get()
        already_open = list(takewhile(lambda pair: pair[0] == pair[1], zip(self._path, caller, strict=False)))
        scopes += self._path[len(already_open) :]
        token = _CALLER.set(self._path or caller)
        try:
            return self.forward(*args, **kwargs)
        except ShapeError as error:
            error.add_note(f"in {type(self).__name__} {'.'.join(self._path)}".rstrip())
            raise
        finally:
            _CALLER.reset(token)
            del scopes[depth:]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), ModuleTensor) and not isinstance(value, ModuleTensor | None):
            raise TapeError(
                f"{type(self).__name__}.{name} can only be replaced by an nn.Parameter or nn.Buffer, "
                f"not {type(value).__name__}: to write to it in a program, use copy_"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is on no tape, so it has no name."""
        return {name: value for name, value in vars(self).items() if name != "_path"}

    def add_module(self, name: str, module: Module) -> None:
        self._register(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, Parameter | None)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Keep an array as state, which ``forward`` may update with ``copy_``."""
        self._register(name, None if tensor is None else Buffer(tensor, persistent=persistent), Buffer | None)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._members(Module))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Itself under the name "", and all below it."""
        return _distinct(self._walk())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Frozen ones too. A tied parameter comes once, under its first name."""
        return _distinct(self._tensors(Parameter))

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return _distinct(self._tensors(Buffer))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Buffer]:
        return (buffer for _, buffer in self.named_buffers())

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call ``fn`` on every module, children before their parent."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Choose what dropout and the norms emit from now on. Recorded programs stay as they are."""
        self.training = bool(mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all its parameters, for the programs recorded from now on."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, dtype: Any) -> Self:
        """Make its float tensors float32 or float64, before ``tape.add``. A ``Session`` chooses the device."""
        if conversion_type(dtype) not in FLOATS:
            raise ShapeError(f"a module can be float32 or float64, not {as_dtype(dtype)}")
        # Those on a tape refuse, so they go first, while nothing has changed.
        for _, tensor in sorted(self._tensors(ModuleTensor), key=lambda named: named[1]._live_builder() is None):
            tensor._convert(dtype)
        return self

    def __repr__(self) -> str:
        arguments = inspect.signature(type(self).__init__).parameters
        settings = ", ".join(
            f"{name}={value!r}"
            for name, argument in arguments.items()
            if isinstance(value := vars(self).get(name), int | float | str | tuple) and value != argument.default
        )
        children = "".join(f"\n({name}): {child!r}" for name, child in self._members(Module))
        return f"{type(self).__name__}({settings}{textwrap.indent(children, '  ')}{children[:1]})"

    def _register(self, name: str, member: object, kind: Any) -> None:
        check_name(name, "the name of a module's member")
        if not isinstance(member, kind):
            raise TapeError(f"{type(self).__name__} cannot take {member!r} as {name!r}: it has the wrong type")
        if "." in name or hasattr(type(self), name):
            raise TapeError(f"the name {name!r} has a dot in it, or is taken by {type(self).__name__} itself")
        setattr(self, name, member)

    def _members(self, kind: type[Member]) -> list[tuple[str, Member]]:
        return [(name, member) for name, member in vars(self).items() if isinstance(member, kind)]

    def _walk(self, name: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """A shared module comes once for each of its names."""
        if any(self is ancestor for ancestor in above):
            raise TapeError(f"the module {name!r} contains itself")
        yield name, self
        for child_name, child in self._members(Module):
            yield from child._walk(dotted(name, child_name), (*above, self))

    def _tensors(self, kind: type[Member], prefix: str = "") -> Iterator[tuple[str, Member]]:
        for path, module in self._walk(prefix):
            yield from ((dotted(path, name), tensor) for name, tensor in module._members(kind))


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    firsts: dict[int, tuple[str, Member]] = {}
    for name, member in named:
        firsts.setdefault(id(member), (name, member))
    return iter(firsts.values())
