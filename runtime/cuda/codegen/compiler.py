"""From a kernel's description to its cubin, through the disk cache. With a warm cache Numba is not imported."""

import importlib
import re
import threading
from collections.abc import Callable
from functools import cache, partial

from cuda.bindings import nvjitlink

from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cache import cached
from tapegraph.runtime.cuda.codegen.inlining import inline_formulas
from tapegraph.runtime.cuda.codegen.joining import join_kernels
from tapegraph.runtime.cuda.probe import software_versions
from tapegraph.runtime.cuda.specs import JoinedKernel, Kernel

# The first PTX version with all that our kernels use. The assembler may be older than the compiler: once a CUDA 12
# build of PyTorch has loaded its nvJitLink, that is the one in the process.
_PTX_VERSION = ".version 8.1"
# Kernels are assembled side by side, but a template that several need is compiled once.
_numba_lock = threading.Lock()


def cubin(kernel: Kernel | JoinedKernel, capability: tuple[int, int]) -> bytes:
    return _stored((kernel, capability), lambda: assemble(kernel_ptx(kernel), capability))


def kernel_ptx(kernel: Kernel | JoinedKernel) -> str:
    if isinstance(kernel, JoinedKernel):
        return join_kernels(kernel, [_inlined(member, in_table=True) for member in kernel.members])
    return _inlined(kernel, in_table=False)


def _inlined(kernel: Kernel, in_table: bool) -> str:
    with _numba_lock:
        template = _compiled("template_ptx", kernel.template)
        return inline_formulas(kernel, template, partial(_compiled, "library_ptx"), in_table)


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Assemble it here: a driver takes cubins from a newer toolkit, but not PTX."""
    # -lineinfo keeps the PTX in the cubin, for profilers.
    options = ["-arch=sm_{}{}".format(*capability), "-lineinfo"]
    if nvjitlink.version() >= (12, 8):  # Older ones refuse the option.
        options.append("-no-cache")
    source = re.sub(r"^\.version \S+", _PTX_VERSION, ptx, flags=re.MULTILINE).encode()
    link = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(link)
        return _fetch(link, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
    except nvjitlink.nvJitLinkError as error:
        log = _fetch(link, nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode().strip("\0\n")
        raise RuntimeError(f"{error}: {log}") from None
    finally:
        nvjitlink.destroy(link)


def _fetch(link: int, size: Callable[[int], int], fill: Callable[[int, bytearray], None]) -> bytes:
    content = bytearray(size(link))
    if content:
        fill(link, content)
    return bytes(content)


@cache
def _compiled(builder: str, *arguments: object) -> str:
    def build() -> bytes:
        toolchain = importlib.import_module("tapegraph.runtime.cuda.codegen.toolchain")
        return str(getattr(toolchain, builder)(*arguments)).encode()

    return _stored((builder, arguments), build).decode()


def _stored(what: object, build: Callable[[], bytes]) -> bytes:
    try:
        return cached(f"cuda {software_versions()} {nvjitlink.version()} {what!r}", build)
    except DeviceError:  # From a template, inside a kernel's build.
        raise
    except Exception as error:  # A missing or mismatched part of the toolkit fails in many ways.
        raise DeviceError(
            f"a CUDA kernel could not be compiled ({type(error).__name__}: {error}). "
            "Check the toolchain with pip install 'tapegraph[cuda]', or use device='cpu'"
        ) from error
