import io
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files import tape_file
from tests.support import sealed


def small_tape():
    tape = tg.Tape()
    weight = tape.parameter("w", np.arange(4.0))
    tape.state("mask", [True, False])
    with tape.record("p"):
        tape.output("y", tg.relu(weight))
    return tape


@pytest.fixture
def saved(tmp_path):
    small_tape().save(path := tmp_path / "größe 1.TAPE")
    return path


def rewrite(path, change, mask=b"\1\0"):
    """The small tape with its header changed, under valid checksums."""
    header = list(msgpack.Unpacker(io.BytesIO(path.read_bytes())))[4]
    change(header)
    path.write_bytes(sealed(msgpack.packb(header), [np.arange(4.0).tobytes(), mask]))


def test_the_same_tape_gives_the_same_bytes_by_any_route(saved, tmp_path):
    first = saved.read_bytes()
    for source in (small_tape(), tg.load(saved), tg.Session(tg.load(saved), "reference")):
        source.save(saved)
        assert saved.read_bytes() == first
    assert list(tmp_path.iterdir()) == [saved]


def test_any_cut_flipped_bit_or_added_byte_is_a_format_error(saved, monkeypatch):
    monkeypatch.setattr(tape_file, "CHUNK_BYTES", 16)
    small_tape().save(saved)
    whole = saved.read_bytes()
    assert tg.load(saved).programs == ["p"]
    cuts = [whole[:length] for length in range(len(whole))]
    flips = [(int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]
    # The two chunks of "w", each with its own checksum, and then the one of "mask".
    swapped = whole[:-64] + whole[-38:-12] + whole[-64:-38] + whole[-12:]

    for damaged in [*cuts, *flips, swapped, whole + b"\0"]:
        saved.write_bytes(damaged)
        with pytest.raises(tg.FormatError, match=saved.name):
            tg.load(saved)


def test_a_newer_version_says_to_upgrade(saved):
    raw = saved.read_bytes()
    saved.write_bytes(raw[:14] + b"\2" + b"all else may change")

    with pytest.raises(tg.FormatError, match=r"version is 2.*upgrade tapegraph"):
        tg.load(saved)


def test_unknown_keys_and_metadata_survive_a_session_at_every_level(saved):
    def extend(header):
        for level in (header, header["tensors"][0], header["programs"][0], header["programs"][0]["tensors"][0]):
            level |= {"metadata": {"note": [1, None]}, "later": b"\0", "required": ["metadata"]}

    rewrite(saved, extend)
    before = saved.read_bytes()

    tg.Session(tg.load(saved), "reference").save(saved)

    assert saved.read_bytes() == before


def with_newer_sizes(program):
    program["tensors"][0]["shape"] = [["seq", 1, 0]]
    program.update(ranges=[], required=["ranges"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(later=1, required=["later"]), "requires 'later', which needs a newer tapegraph"),
        (lambda header: header.update(seed="a newer kind", required=["later"]), "needs a newer tapegraph"),
        (lambda header: header["tensors"][0].update(dtype="int4", required=["packing"]), "'w' requires 'packing'"),
        (lambda header: with_newer_sizes(header["programs"][0]), "requires 'ranges', which needs a newer tapegraph"),
        (lambda header: header.pop("seed"), "lacks the key 'seed'"),
        (lambda header: header.update(programs={}), "must be of type list, not dict"),
        (lambda header: header["tensors"][1].update(id="w"), "'w' occurs twice"),
        (lambda header: header["tensors"][1].update(id="\x1b[2J"), "not printable"),
        (lambda header: header["tensors"][0].update(dtype="object"), "'object', not one of float32"),
        (lambda header: header["tensors"][0].update(shape=[2**40]), "is cut short"),
        (lambda header: header["tensors"][0].update(shape=[2**40, 2**40]), "more than 2"),
        (lambda header: header["tensors"][0].update(shape=[-4]), "negative size"),
        (lambda header: header["tensors"][0].update(shape=[["batch", 1, 0]]), "cannot depend on the batch"),
        (lambda header: header["programs"][0].update(commands=b"\x7f" * 16), "command 0 at byte 0: unknown opcode"),
        (lambda header: header["programs"][0]["tensors"][0].update(shape=[5]), r"'t_gpu_0' is float64 \(5,\)"),
    ],
)
def test_a_wrong_header_under_valid_checksums_is_refused(saved, change, message):
    rewrite(saved, change)

    with pytest.raises(tg.FormatError, match=message):
        tg.load(saved)


def test_a_bool_must_be_0_or_1(saved):
    rewrite(saved, lambda _: None, mask=b"\1\2")

    with pytest.raises(tg.FormatError, match="'mask' holds the byte 2"):
        tg.load(saved)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (b"\x08\x08\x12\x07pytorch\x1a\x032.1", "ONNX model.*tapegraph import"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (pickle.dumps({}), "pickle"),
        (b"PK\3\4", "zip file"),
        (b"\x80\2\0\0\0\0\0\0{", "safetensors"),
        (b"hello", "begins with b'hello'"),
    ],
)
def test_another_kind_of_file_is_named(saved, content, message):
    saved.write_bytes(content)

    with pytest.raises(tg.FormatError, match=f"not a tape file: .*{message}"):
        tg.load(saved)


def test_loading_holds_the_data_once(saved):
    tape = tg.Tape()
    tape.state("big", np.zeros(5 << 20, np.float32))
    tape.save(saved)

    tracemalloc.start()
    tg.load(saved)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert 20 << 20 < peak < 21 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither file size limits nor SIGKILL")
@pytest.mark.parametrize(
    ("obstacle", "status", "message"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1, "File too large"),
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)", -9, ""),
    ],
    ids=["no room", "killed"],
)
def test_a_save_that_fails_leaves_the_old_file_whole(saved, obstacle, status, message):
    before = saved.read_bytes()
    script = f"""
import os, resource, signal, sys, tapegraph
tape = tapegraph.Tape()
tape.state("long", [1.0] * 10_000)
{obstacle}
tape.save(sys.argv[1])"""

    ended = subprocess.run([sys.executable, "-c", script, saved], cwd=Path(__file__).parents[3], capture_output=True)

    assert ended.returncode == status
    assert message in ended.stderr.decode()
    assert saved.read_bytes() == before


def test_a_save_keeps_links_and_permissions(saved, tmp_path):
    saved.chmod(0o640)
    (link := tmp_path / "link.tape").symlink_to(saved)

    tg.Tape().save(link)

    assert link.is_symlink()
    assert (tg.load(saved).programs, saved.stat().st_mode & 0o777) == ([], 0o640)


def test_a_folder_is_neither_read_nor_replaced(tmp_path):
    with pytest.raises(tg.TapeError, match="cannot read"):
        tg.load(tmp_path)
    with pytest.raises(tg.TapeError, match="not a regular file"):
        tg.Tape().save(tmp_path)
