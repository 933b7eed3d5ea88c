"""The manual's examples print what the pages show, and its table of functions is complete."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tapegraph as tg

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))
CODE = r"((?:(?!```).)*)```\n"
# A page's other Python blocks are fragments, which need files or names of the reader's own.
PYTHON = rf"```python\n{CODE}\n(?:It prints:\n\n```text\n{CODE}|(?=(?:[^\n]+\n)+\n```console))"
EXAMPLE = re.compile(rf"{PYTHON}|```console\n{CODE}", re.DOTALL)
DECIMAL = re.compile(r"\d+\.\d{4,}")
TIME = re.compile(r"[\d.]+ (s|ms|us)\b.*")


def examples(page):
    return EXAMPLE.findall(page.read_text("utf-8"))


def same_line(shown, printed):
    """A time and what follows it may differ between machines, as may the last digits of a float32."""
    shown, printed = (TIME.sub("TIME", line) for line in (shown, printed))
    if DECIMAL.sub("X", shown).split() != DECIMAL.sub("X", printed).split():
        return False
    expected, actual = ([float(number) for number in DECIMAL.findall(line)] for line in (shown, printed))
    return actual == pytest.approx(expected, rel=1e-4)


def assert_shows(shown, printed):
    """Every line on the page was printed, in that order. A page may leave lines out, and marks that with ``...``."""
    remaining = iter(printed.splitlines())
    for line in shown.splitlines():
        assert line == "..." or any(same_line(line, each) for each in remaining), f"{line!r} is not in:\n{printed}"


def shell(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if command.startswith("mpiexec") and not shutil.which("mpiexec", path=path):
        pytest.skip("there is no mpiexec")
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, shell=True, env=environment, text=True, timeout=300, **pipes)


@pytest.fixture
def readme_files(tmp_path, monkeypatch):
    """A working folder with the README's ``cnn.tape`` and ``data.npz``, and a clone's ``tests``."""
    monkeypatch.chdir(tmp_path)
    script = re.search(rf"## From scratch.*?```python\n{CODE}", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    exec(script.partition("with tg.Session")[0], {})
    Path("tests").symlink_to(ROOT / "tests")


@pytest.mark.usefixtures("readme_files")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(page, capsys, monkeypatch):
    # A plan's kernels depend on the SIMD width, and the pages show those of AVX2.
    monkeypatch.setenv("TAPEGRAPH_VECTOR_BITS", "256")
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    names = {}
    for code, shown, console in examples(page):
        exec(code, names)
        assert_shows(shown, capsys.readouterr().out)
        for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", console, re.MULTILINE):
            result = shell(command)
            assert result.returncode == int(output.startswith("Error:")), result.stdout
            assert_shows(output, result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_output_on_a_page_goes_unchecked(page):
    promised = re.findall(r"^(?:It prints:|```console)$", page.read_text("utf-8"), re.MULTILINE)
    assert sum(bool(shown or console) for _, shown, console in examples(page)) == len(promised)


def test_the_table_of_functions_is_complete():
    table = (DOCS / "operations.md").read_text("utf-8").split("## Functions")[1].split("\n\n")[1]
    general = {
        name
        for name in tg.__all__
        if re.fullmatch(r"tapegraph\.ops\.\w+", getattr(getattr(tg, name), "__module__", ""))
    }
    assert set(re.findall(r"`(\w+)`", table)) == general
