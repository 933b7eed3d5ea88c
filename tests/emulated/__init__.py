"""Runs the CUDA back end without a GPU: its real launch code on a stand-in driver, its real PTX on an emulator."""

import ctypes
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

from tests.emulated.cublas import Cublas
from tests.emulated.cudnn import Cudnn
from tests.emulated.driver import Driver
from tests.emulated.exports import export
from tests.emulated.state import Gpu


@cache
def obstacle():
    """Why the stand-in cannot be loaded into this process, or None."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the CUDA emulator needs Linux and a C compiler"
    if not find_spec("numba_cuda"):
        return "the CUDA emulator needs the CUDA toolchain: pip install 'tapegraph[cuda]'"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return "a real CUDA driver is installed, and the stand-in cannot take its place"


@cache
def _stand_ins():
    if obstacle():
        raise RuntimeError(obstacle())
    driver = Driver()
    driver.cublas, driver.cudnn = Cublas(driver), Cudnn(driver)
    export(driver, "libcuda.so.1", ["cuDriverGetVersion"])
    for name, library in (("cublas", driver.cublas), ("cudnn", driver.cudnn)):
        functions = [function for function in vars(type(library)) if function.startswith(name)]
        _redirect(name, export(library, f"lib{name}_stand_in.so", functions))
    return driver


def _redirect(name, library):
    """A stand-in cannot take the real library's name: a CUDA build of PyTorch links against that."""
    from cuda import pathfinder

    load, found = pathfinder.load_nvidia_dynamic_lib, SimpleNamespace(abs_path=library._name)
    pathfinder.load_nvidia_dynamic_lib = lambda wanted: found if wanted == name else load(wanted)


@contextmanager
def plugged_in(*gpus):
    """A library cannot be unloaded, so outside this block the stand-in finds no GPU, and "auto" means the CPU."""
    driver = _stand_ins()
    before, driver.gpus, driver.last_error = driver.gpus, list(gpus or [Gpu()]), None
    try:
        yield driver
    finally:
        if driver.last_error:
            print(f"the stand-in driver last refused: {driver.last_error}", file=sys.stderr)
        driver.gpus, driver.fault = before, None
