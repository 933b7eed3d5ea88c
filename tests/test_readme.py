"""The README's examples run, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def blocks(section, language):
    text = (ROOT / "README.md").read_text("utf-8").split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_examples_train_a_network(tmp_path):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True, text=True)

    (script,) = blocks("From scratch", "python")
    losses = [float(line) for line in python("-c", script).stdout.split()]
    assert losses[-1] < losses[0] / 4
    commands = [
        line for block in blocks("From scratch", "sh") for line in block.splitlines() if line.startswith("tapegraph ")
    ]
    for command in commands:
        python("-m", "tapegraph.cli", *shlex.split(command)[1:])
    predicted = np.load(tmp_path / "results.npz")["logits"].argmax(axis=1)
    np.testing.assert_array_equal(predicted, np.load(tmp_path / "data.npz")["y"])
    assert "CONV2D" in (tmp_path / "cost.html").read_text("utf-8")


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
