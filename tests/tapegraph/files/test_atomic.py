import errno
import os
import subprocess
import sys
import time

import filelock
import pytest

import tapegraph as tg
from tapegraph.files.atomic import check_writable, replacing, write_text
from tests.cli.models import ROOT

SAVE = """
import sys
from tapegraph.files.atomic import replacing
with replacing(sys.argv[1]) as file:
    file.write(b"theirs")
    print(flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("setup", ["", "import sys; sys.modules['fcntl'] = None"], ids=["fcntl", "no fcntl"])
def test_a_save_removes_what_a_kill_left_but_not_a_save_in_progress(tmp_path, setup):
    def begin():
        words = [sys.executable, "-W", "ignore", "-c", setup + SAVE, tmp_path / "net [1].tape"]
        process = subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline() == os.linesep.encode()
        return process

    with begin() as slow, begin() as killed:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.glob("*.partial"))) == 2
        with begin() as later:
            later.communicate()
        assert len(list(tmp_path.glob("*.partial"))) == 1
        slow.communicate()

    assert (slow.returncode, later.returncode) == (0, 0)
    assert os.listdir(tmp_path) == ["net [1].tape"]


def test_only_the_target_s_own_leftovers_are_removed(tmp_path):
    others = {".net.tape.mine.partial", ".other.tape.0123abcd.partial", "net.tape.0123abcd.partial"}
    for name in (*others, ".net.tape.0123abcd.partial", ".net.tape.4567abcd.lock"):
        (tmp_path / name).touch()

    with replacing(tmp_path / "net.tape") as outer:
        tg.Tape().save(tmp_path / "net.tape")
        outer.write(b"last")

    assert set(os.listdir(tmp_path)) == {"net.tape", *others}
    assert (tmp_path / "net.tape").read_bytes() == b"last"


def test_a_file_system_without_locks_takes_a_save_and_loses_nothing(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    (tmp_path / ".net.tape.0123abcd.partial").touch()

    tg.Tape().save(tmp_path / "net.tape")

    assert set(os.listdir(tmp_path)) == {"net.tape", ".net.tape.0123abcd.partial"}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Holds ``net.tape`` open. Other systems are made to refuse to replace it then, as Windows does."""
    replace = os.replace

    def replace_unless_open(*paths):
        if not file.closed:
            error = PermissionError(errno.EACCES, "Access is denied")
            error.winerror = 5
            raise error
        replace(*paths)

    (tmp_path / "net.tape").write_bytes(b"old")
    with (tmp_path / "net.tape").open("rb") as file:
        if sys.platform != "win32":
            monkeypatch.setattr(os, "replace", replace_unless_open)
        yield file


def test_a_save_waits_for_a_reader_to_close_the_file(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(time, "sleep", lambda _: reader.close())

    write_text(tmp_path / "net.tape", "new")

    assert (tmp_path / "net.tape").read_bytes() == b"new"


def test_a_file_that_stays_open_is_left_whole(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(time, "sleep", lambda _: None)

    with pytest.raises(tg.TapeError, match=r"net\.tape': a program holds it open"):
        write_text(tmp_path / "net.tape", "new")

    assert (os.listdir(tmp_path), reader.read()) == (["net.tape"], b"old")


@pytest.mark.skipif(sys.platform != "win32", reason="other systems can replace a read-only file")
def test_a_read_only_file_is_refused_before_the_work(tmp_path):
    (tmp_path / "net.tape").touch()
    (tmp_path / "net.tape").chmod(0o444)

    with pytest.raises(tg.TapeError, match="it is read-only"):
        check_writable(tmp_path / "net.tape")


@pytest.mark.skipif(os.name != "posix" or not os.path.isdir("/dev/fd"), reason="descriptors have no names here")
def test_a_link_to_a_descriptor_gains_text_and_is_never_replaced(tmp_path):
    with (tmp_path / "run.out").open("wb", buffering=0) as file:
        (tmp_path / "first").symlink_to(f"/dev/fd/{file.fileno()}")
        (link := tmp_path / "second").symlink_to("first")
        file.write(b"before ")
        write_text(link, "text")
        with pytest.raises(tg.TapeError, match=f"second': it is the open descriptor {file.fileno()}"):
            tg.Tape().save(link)
        file.write(b" after")

    assert (tmp_path / "run.out").read_text() == "before text after"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.npz")

    with pytest.raises(tg.TapeError, match="it is a pipe"):
        tg.Tape().export(pipe)

    assert pipe.is_fifo()
