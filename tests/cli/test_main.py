import os
import subprocess
import sys

import numpy as np
import pytest

import tapegraph as tg
from tests.cli.models import ROOT


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no control codes in a name")
def test_a_missing_file_is_a_failure_with_its_control_codes_escaped(cli, tmp_path):
    (tmp_path / "\x1b[2Jbad.tape").write_bytes(b"")

    assert "cannot read 'absent.tape': No such file" in cli("verify", "absent.tape", status=1).stderr
    result = cli("verify", "\x1b[2Jbad.tape", status=1)
    assert result.stderr.startswith("Error: \\x1b[2Jbad.tape: ")
    assert result.stdout == ""


def test_redirected_results_are_utf_8_whatever_the_code_page(tmp_path):
    tape = tg.Tape()
    with tape.record("预测"):
        tape.output("é", -tape.input("x", (2,)))
    tape.save(tmp_path / "net.tape")
    command = [sys.executable, "-m", "tapegraph.cli", "inspect", "net.tape"]

    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"})

    assert "预测" in printed.decode()
    assert "é" in printed.decode()


def test_an_unknown_command_is_wrong_usage(cli):
    assert "No such command 'fly'" in cli("fly", status=2).stderr


def test_verify_passes_a_whole_file_and_names_a_damaged_tensor(cli, model):
    assert "ok, programs 'predict', 'train'" in cli("verify", model).stdout

    raw = bytearray(model.read_bytes())
    raw[-8] ^= 1
    model.write_bytes(raw)
    assert "the data of 'fc.bias.exp_avg_sq' is damaged" in cli("verify", model, status=1).stderr


def test_verify_warns_of_a_known_mistake_and_still_passes(cli, model):
    assert cli("verify", model).stderr == ""
    tape = tg.Tape()
    weight, bias = tape.parameter("w", np.ones(16, np.float32)), tape.parameter("b", [0.0])
    with tape.record("p"):
        tape.output("y", tg.conv2d_multi_channel(tape.input("x", (1, 6, 6)), weight, bias, 4, 4, "same"))
    tape.save(model)

    assert cli("verify", model).stderr.startswith("warning: program 'p': command 0 (CONV2D_MULTI_FORWARD)")


def test_devices_lists_gpus_or_says_why_there_are_none(cli, monkeypatch):
    monkeypatch.setattr("tapegraph.cli.commands.devices.cuda_devices", lambda: ["cuda:0  Old GPU, 2.0 GiB"])
    monkeypatch.setattr("tapegraph.cli.commands.devices.cuda_problem", lambda: "it is too old")

    lines = cli("devices").stdout.splitlines()

    assert [line.split()[0] for line in lines] == ["cpu", "reference", "cuda:0", "cuda", "auto"]
    assert lines[2:4] == ["cuda:0     Old GPU, 2.0 GiB", "cuda       not usable: it is too old"]


def test_help_and_verify_load_no_compiler(model):
    script = (
        "import sys; from tapegraph.cli.main import main\n"
        "for words in (['--help'], ['verify', sys.argv[1]]): main(words, standalone_mode=False)\n"
        "print('loaded:', sorted({'numba', 'llvmlite', 'torch', 'PIL', 'onnx'} & sys.modules.keys()))"
    )
    printed = subprocess.run([sys.executable, "-c", script, model], cwd=ROOT, capture_output=True, text=True).stdout

    assert "\n  import " in printed
    assert printed.endswith("loaded: []\n")
