"""``train`` as job scripts and remote shells start it: with redirected output, and a terminal that may go."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.models import REFERENCE, ROOT, values

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="these need POSIX"),
    pytest.mark.usefixtures("cli", "model"),
]
TRAIN = ["train", "model.tape", "--data", "data.npz", "--batch-size", "10", "--epochs", "3", *REFERENCE]


def start(*words, setup="", **streams):
    script = f"{setup}\nfrom tapegraph.cli.main import main\nmain()"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    return subprocess.Popen([sys.executable, "-c", script, *TRAIN, *words], env=environment, **streams)


def first_words(text):
    return [line.replace(",", " ").split()[0] for line in text.splitlines()]


@pytest.mark.parametrize(("log", "mode"), [("link", "a"), ("link", "w"), ("run.out", "a")])
def test_a_log_on_standard_output_joins_what_is_there(log, mode):
    Path("link").symlink_to("/dev/fd/1")

    with open("run.out", mode) as out:
        print("started", file=out, flush=True)
        assert start("--save", "out.tape", "--log", log, stdout=out).wait() == 0

    assert first_words(Path("run.out").read_text()) == ["started", "epoch", "1", "epoch", "2", "epoch", "3", "epoch"]


def test_a_log_goes_into_a_pipe_on_standard_output():
    Path("link").symlink_to("/dev/fd/1")

    printed, _ = start("--save", "out.tape", "--log", "link", stdout=subprocess.PIPE, text=True).communicate()

    assert first_words(printed) == ["epoch", "1", "epoch", "2", "epoch", "3", "epoch"]


def test_a_tape_is_not_saved_to_standard_output():
    Path("link").symlink_to("/dev/fd/1")
    Path("run.out").write_text("started\n")

    with open("run.out", "a") as out:
        _, message = start("--save", "link", stdout=out, stderr=subprocess.PIPE, text=True).communicate()

    assert "cannot write 'link': it is standard output" in message
    assert Path("run.out").read_text() == "started\n"


def test_a_named_pipe_gets_all_rows_in_one_opening(cli):
    os.mkfifo("pipe")

    with ThreadPoolExecutor() as pool:
        rows = pool.submit(Path("pipe").read_text)
        cli(*TRAIN, "--save", "out.tape", "--log", "pipe")

    assert first_words(rows.result()) == ["epoch", "1", "2", "3"]


def test_a_log_that_fails_does_not_cost_the_epoch(cli, after_step):
    reader, writer = os.pipe()
    Path("link").symlink_to(f"/dev/fd/{writer}")
    after_step(1, lambda: os.close(reader))

    message = cli(*TRAIN, "--save", "out.tape", "--log", "link", status=1).stderr
    os.close(writer)

    assert "cannot write 'link': Broken pipe" in message
    assert values("out.tape")["step"] == 5
    cli(*TRAIN, "--save", "out.tape", "--log", "log.csv", "--resume")
    cli(*TRAIN, "--save", "whole.tape")
    assert Path("out.tape").read_bytes() == Path("whole.tape").read_bytes()
    assert first_words(Path("log.csv").read_text()) == ["epoch", "1", "2", "3"]


# The process takes the terminal as its own, and stops itself after its second step.
ON_A_TERMINAL = """
import fcntl, itertools, os, signal, termios
from tapegraph.training.state import Progress
fcntl.ioctl(1, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.{})
after_step, steps = Progress.after_step, itertools.count(1)
Progress.after_step = lambda *given: (next(steps) == 2 and signal.raise_signal(signal.SIGSTOP)) or after_step(*given)
"""


@pytest.mark.parametrize(("handler", "status", "steps"), [("SIG_DFL", 1, 2), ("SIG_IGN", 0, 15)])
def test_a_hangup_saves_unless_it_is_ignored(handler, status, steps):
    ours, theirs = os.openpty()
    streams = {"stdout": theirs, "stderr": theirs, "start_new_session": True}

    with start("--save", "out.tape", setup=ON_A_TERMINAL.format(handler), **streams) as process:
        os.close(theirs)
        os.waitpid(process.pid, os.WUNTRACED)
        os.close(ours)
        process.send_signal(signal.SIGCONT)

    assert (process.returncode, values("out.tape")["step"]) == (status, steps)


def test_training_needs_no_sighup(cli, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")

    cli(*TRAIN, "--save", "out.tape")

    assert values("out.tape")["step"] == 15
