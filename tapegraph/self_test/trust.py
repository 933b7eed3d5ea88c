"""Chooses a session's device, and has a GPU prove itself before its first use."""

import warnings
from dataclasses import replace
from typing import Any

from tapegraph.opcodes.errors import DeviceError
from tapegraph.runtime.cache import cached
from tapegraph.runtime.devices import Target, choose_target, cuda_devices
from tapegraph.self_test.comparison import run_trials
from tapegraph.self_test.trials import SELF_TEST

# GPUs by their identities. Only a pass goes to disk, as a failure may not last: the memory may have been full.
_passed: set[str] = set()
_warned_of: set[str] = set()


def trusted_target(device: str, threads: int | None = None, turn: int = 0, **switches: Any) -> Target:
    """As ``choose_target``, but only with a GPU that has passed. Unless one is named, ``turn`` picks among the GPUs."""
    target = choose_target(device, threads, **switches)
    if target.backend != "cuda":
        return target
    if turn and ":" not in device:
        target = replace(target, ordinal=turn % max(1, len(cuda_devices())))
    identity = target.module("backend").identity(target)
    if identity not in _passed and not (device == "auto" and identity in _warned_of):
        try:
            cached(f"self-test {identity}", lambda: _self_test(target))
            _passed.add(identity)
        except DeviceError as error:
            if device != "auto":
                raise
            _warned_of.add(identity)
            warnings.warn(f"the CPU is used, because {error}", stacklevel=3)
    return target if identity in _passed else choose_target("cpu", threads, **switches)


def _self_test(target: Target) -> bytes:
    for trial, kernels, fault in run_trials(SELF_TEST, target):
        if fault is not None:
            raise DeviceError(
                f"{target.name} failed its self-test in the kernel {' or '.join(kernels)} ({trial}): {fault}. "
                "`tapegraph devices --check` prints what a bug report needs"
            )
    return b"passed"
