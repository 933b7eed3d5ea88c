"""A few samples of each entry. ``make op-db`` runs them all."""

import re
import subprocess
import sys
from pathlib import Path


def test_nearly_all_are_right_and_none_is_wrong(torch):
    # Importing the samples changes the settings of PyTorch and Hypothesis for the whole process.
    command = [sys.executable, "-m", "tests.op_db", "--most", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    right, total = map(int, re.search(r"(\d+) of (\d+) right", done.stdout).groups())
    assert right >= 0.95 * total > 500
