"""What the real compiler makes of the kernels, and how seldom it is needed."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.opcodes.dtypes import FLOAT64
from tapegraph.runtime.cuda.planning.batching import kernel_of
from tapegraph.runtime.cuda.planning.steps import LibraryStep
from tapegraph.runtime.cuda.specs import COPY, JoinedKernel
from tapegraph.runtime.devices import Target
from tapegraph.runtime.plan import make_plan
from tapegraph.self_test.trials import TRIALS
from tapegraph.tape import data_of, tape_of
from tests.conformance.case import TOLERANCE
from tests.conformance.test_conformance import FIXED_CASES
from tests.emulated.cubins import read_cubin
from tests.runtime.cuda.harness import classifier, examples

pytest.importorskip("numba_cuda", reason="the CUDA toolchain is not installed: pip install 'tapegraph[cuda]'")

from tapegraph.runtime.cuda.codegen import compiler

MODELS = [
    Work("MLP", 32, "Adam"),
    Work("LeNet-5", 32, "Adam"),
    Work("MNIST CNN", 64, "Adam"),
    Work("ResNet-18", 64, "SGD"),
]


def kernels_of(tape, batch=1, **settings):
    data, kernels = data_of(tape), set()
    for program in data.programs.values():
        plan = make_plan(data, program, {"batch": batch}, Target("cuda", **settings))
        for group in plan.launches:
            steps = [plan.steps[position] for position in group]
            launches = [[each] for each in steps[0].fallback] if isinstance(steps[0], LibraryStep) else [steps]
            kernels.update(map(kernel_of, launches))
    return kernels


def members(kernel):
    return kernel.members if isinstance(kernel, JoinedKernel) else (kernel,)


@cache
def tried_kernels():
    tried = [
        kernels_of(tape_of(trial.make()[0]), allow_tf32=trial.allow_tf32, precision=trial.precision) for trial in TRIALS
    ]
    return {COPY}.union(*tried)


@cache
def all_kernels():
    of_cases = [kernels_of(case.make(dtype)[0], 3) for case in FIXED_CASES for dtype in TOLERANCE]
    of_models = [kernels_of(record(work), work.batch, allow_tf32=tf32) for work in MODELS for tf32 in (False, True)]
    of_models.append(kernels_of(record(MODELS[2]), MODELS[2].batch, precision="bfloat16"))
    return tried_kernels().union(*of_cases, *of_models)


def faults(kernel, module):
    """What is correct but slow."""
    terms = [term for member in members(kernel) for slot in member.slots for term in slot.formula.terms]
    # An int64 quotient that a formula asks for divides in 64 bits only for values that 32 cannot hold.
    statements = [statement for statement in module.program.statements if not statement.startswith("@%wide ")]
    opcodes = {word for statement in statements for word in statement.split()[:2]}
    # The maths library reduces a huge angle with float64 and a local array, on a path that others skip.
    has_angles = any(term.operation in ("sin", "cos") for term in terms)
    float64 = FLOAT64 in {*(member.template.dtype for member in members(kernel)), *(term.dtype for term in terms)}
    checks = {
        "float64": not (float64 or has_angles) and any(".f64" in opcode for opcode in opcodes),
        "64-bit division": bool(opcodes & {"div.s64", "div.u64", "rem.s64", "rem.u64"}),
        "spills": module.stack_bytes > (module.program.space_bytes["local"] + 16 if has_angles else 0),
    }
    return [fault for fault, found in checks.items() if found]


def faults_on(capability, kernels):
    found = {}
    for kernel in kernels:
        image = np.frombuffer(compiler.cubin(kernel, capability), np.uint8)
        module = read_cubin(image.ctypes.data)
        assert module.architecture == 10 * capability[0] + capability[1]
        found.update(dict.fromkeys(faults(kernel, module), kernel))
    return found


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_every_kernel_assembles_with_no_float64_wide_division_or_spills(capability):
    assert faults_on(capability, all_kernels()) == {}
    names = "copy map rows long_rows reduce sums moments scatter sort_runs merge_runs product depthwise attention"
    assert {kernel.template.name for kernel in all_kernels()} == {*names.split(), "attention_gradient"}


def test_so_does_the_longest_formula_of_each_template_for_the_oldest_gpu():
    def terms(kernel):
        return sum(len(slot.formula.terms) for member in members(kernel) for slot in member.slots), repr(kernel)

    longest = {kernel.template: kernel for kernel in sorted(all_kernels(), key=terms)}
    served = [kernel for template, kernel in longest.items() if not (template.tile and template.tile.rounding)]
    assert faults_on((7, 5), served) == {}


def test_a_product_s_loop_holds_at_least_four_levels_of_its_sums():
    for kernel in kernels_of(record(MODELS[2]), 64):
        if tile := kernel.template.tile:
            assert compiler.kernel_ptx(kernel).count("fma.rn") >= 4 * tile.rows * tile.columns / kernel.template.threads


def test_spills_would_be_seen():
    kernel = max(kernels_of(record(MODELS[2]), 64), key=lambda kernel: kernel.template.tile or ())
    starved = compiler.kernel_ptx(kernel).replace(".minnctapersm 3", ".minnctapersm 12")
    image = np.frombuffer(compiler.assemble(starved, (9, 0)), np.uint8)
    assert faults(kernel, read_cubin(image.ctypes.data)) == ["spills"]


@pytest.mark.parametrize("work", MODELS, ids=str)
def test_another_batch_size_needs_a_new_kernel_only_for_a_product_that_changes_its_method(work):
    tape = record(work)
    usual = kernels_of(tape, work.batch)
    assert kernels_of(tape, work.batch - 1) == usual
    for batch in (2, 17, 256):
        assert len(kernels_of(tape, batch) - usual) <= len(usual) // 4


def test_other_batch_sizes_compile_and_load_nothing(stand_in):
    with tg.Session(classifier(), "cuda") as session:
        session.run("train", examples(8))
        loaded = stand_in.calls["cuModuleLoadData"]
        for batch in (2, 5, 33):
            session.run("train", examples(batch))
    assert stand_in.calls["cuModuleLoadData"] == loaded


def test_a_second_process_finds_the_cubins_and_imports_no_compiler(stand_in, tmp_path):
    script = tmp_path / "double.py"
    script.write_text(
        "import sys, tapegraph as tg\n"
        "tape = tg.Tape()\n"
        "with tape.record('main'): tape.output('y', tape.input('x', (2,)) * float(sys.argv[1]))\n"
        "session = tg.Session(tape)\n"
        "print(session.device, *session.run('main', {'x': [1, 2]})['y'], 'numba' in sys.modules)\n"
    )

    def run(factor):
        command = [sys.executable, "-m", "tests.emulated", script, factor]
        return subprocess.check_output(
            command, text=True, env=os.environ | {"TAPEGRAPH_CACHE": str(tmp_path / "cache")}
        )

    assert run("2") == "cuda 2.0 4.0 True\n"
    assert run("3") == "cuda 3.0 6.0 False\n"


def test_a_broken_toolchain_says_what_to_install(monkeypatch, tmp_path):
    (kernel, *_) = kernels_of(classifier())
    monkeypatch.setenv("TAPEGRAPH_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "kernel_ptx", lambda kernel: "this is no PTX")
    with pytest.raises(tg.DeviceError, match=r"(?s)could not be compiled.*tapegraph\[cuda\]"):
        compiler.cubin(kernel, (9, 0))


def test_the_assembler_is_given_a_ptx_version_that_cuda_12_knows():
    (kernel, *_) = kernels_of(classifier())
    assert b".version 8.1" in compiler.cubin(kernel, (9, 0))


def test_an_older_assembler_is_given_only_options_that_it_knows(monkeypatch):
    create, options = compiler.nvjitlink.create, []
    monkeypatch.setattr(compiler.nvjitlink, "version", lambda: (12, 4))
    monkeypatch.setattr(
        compiler.nvjitlink, "create", lambda count, given: options.extend(given) or create(count, given)
    )
    compiler.assemble(compiler.kernel_ptx(COPY), (9, 0))
    assert options == ["-arch=sm_90", "-lineinfo"]


def test_another_assembler_does_not_get_the_cubins_of_this_one(monkeypatch):
    (kernel, *_) = kernels_of(classifier())
    compiler.cubin(kernel, (9, 0))
    monkeypatch.setattr(compiler.nvjitlink, "version", lambda: (12, 8))
    monkeypatch.setattr(compiler, "cached", lambda key, build: key)
    assert "(12, 8)" in compiler.cubin(kernel, (9, 0))


def test_every_template_and_tile_has_a_trial():
    def templates(kernels):
        return {(kernel.template.name, kernel.template.tile) for kernel in kernels}

    assert templates(all_kernels()) == templates(tried_kernels())
