"""Settings for a host that has a checkout and a CUDA toolkit, but not the packages that pip would bring."""

import os
import re
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def prepare():
    """What the user has set stays."""
    if not os.environ.get("TAPEGRAPH_CACHE"):  # The usual folder takes platformdirs to find.
        os.environ["TAPEGRAPH_CACHE"] = str(CHECKOUT / "build" / "kernels")
    if not os.environ.get("CUDA_HOME") and (toolkit := _toolkit()):  # It has libnvvm and libdevice.
        os.environ["CUDA_HOME"] = str(toolkit)


def _toolkit():
    """nvcc is asked where it lives, since the one on the path may be a script that starts it."""
    if not shutil.which("nvcc"):
        return None
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
    top = re.search(r"^#\$ TOP=(.+)$", subprocess.run(command, capture_output=True, text=True).stderr, re.MULTILINE)
    return top and Path(top[1]).resolve()
