"""Turns routines into addresses. With a warm cache that takes neither Numba nor code generation."""

import ctypes
import hashlib
import importlib
import logging  # noqa: F401  Its fork hook must be older than ours, or a fork deadlocks with Numba, which logs.
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tapegraph.opcodes.primitives.expr import FLOAT_ONLY
from tapegraph.runtime.cache import cached, source_digest
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.machine import Machine

_addresses: dict[tuple[Routine, bool], int] = {}
_lock = threading.RLock()
# A child must not inherit a half-loaded routine, nor a lock that nobody will release.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(routine: Routine, machine: Machine) -> int:
    """Code stays loaded for the life of the process."""
    # A loop only computes addresses, so one copy serves every machine.
    key = routine, routine.name.startswith("loops.") or "avx512" in machine.features
    if (address := _addresses.get(key)) is None:
        with _lock:
            address = _addresses[key] = _addresses.get(key) or _load(*key)
    return address


def native_function(routine: Routine, words: int, machine: Machine) -> Callable[..., None]:
    """The routine as a Python function of 64-bit words. A call releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * words)(address_of(routine, machine))


def _load(routine: Routine, allow_avx512: bool) -> int:
    key = repr((routine, source_digest(Path(__file__).parent), llvmlite.__version__, _host(allow_avx512)))
    symbol = "tapegraph_" + hashlib.sha256(key.encode()).hexdigest()[:32]
    engine, code = _engine(), cached(key, lambda: _compile(routine, symbol, allow_avx512))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def _source(routine: Routine, symbol: str, allow_avx512: bool) -> str:
    module, name = routine.name.rsplit(".", 1)
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if module.startswith("loops."):
        from tapegraph.runtime.cpu.loops.native import export

        return export(function, symbol)
    from tapegraph.runtime.cpu.vector.emitter import Emitter

    emit = Emitter(symbol, allow_avx512)
    function(emit, *routine.parameters)
    return emit.finish()


def _compile(routine: Routine, symbol: str, allow_avx512: bool) -> bytes:
    context, machine = llvm.create_context(), _compiler(allow_avx512)
    with llvm.parse_assembly(_source(routine, symbol, allow_avx512), context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        for defined in (*module.functions, *module.global_variables):
            if not defined.is_declaration and defined.name != symbol and not defined.name.startswith("llvm."):
                defined.linkage = "internal"
        module.verify()
        return bytes(machine.emit_object(module))


@cache
def _host(allow_avx512: bool) -> tuple[str, str, str]:
    features = llvm.get_host_cpu_features()
    if not allow_avx512:
        features.update((name, False) for name in list(features) if name.startswith(("avx512", "avx10")))
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten()


def _new_target_machine(allow_avx512: bool = True) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, cpu, features = _host(allow_avx512)
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2, relocation, "jitdefault", jit=True)


_compiler = cache(_new_target_machine)


def _bind_c_maths() -> None:
    """A Windows process holds several C libraries, which round differently. LLVM would take the latest one loaded."""
    if sys.platform == "win32":
        for name in (operation + suffix for operation in FLOAT_ONLY for suffix in ("", "f")):
            if function := getattr(ctypes.cdll.ucrtbase, name, None):
                llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


@cache
def _engine() -> Any:
    _bind_c_maths()
    # An engine takes its target machine for itself.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _new_target_machine())
    # The engine is never freed: a daemon thread may still be running its code when the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
