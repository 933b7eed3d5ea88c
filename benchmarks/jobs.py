"""Runs jobs in a child process and to a budget, so that one that fails, crashes or hangs does not stop the rest.

A job is a function that returns a dict or None, or a generator of dicts. What it has yielded outlives its failure.
After a fault a CUDA process is of no further use. The parent must never touch CUDA: it does not survive a fork.
"""

import inspect
import multiprocessing
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

OUT_OF_TIME = {"timed out", "not run"}


class Part(NamedTuple):
    # Its claim on the budget, in proportion to the other parts'.
    share: float
    jobs: dict[str, Callable]


def in_turn(parts, seconds):
    """Yields the name of a part, the name of its job, and the outcome.

    The time that a part leaves goes to those after it, and at the end to a second try of the jobs that had too little.
    """
    deadline = time.monotonic() + seconds
    for _ in range(2):
        shares, unfinished = sum(part.share for part in parts.values()), {}
        for title, (share, jobs) in parts.items():
            for name, outcome in outcomes(jobs, (deadline - time.monotonic()) * share / shares):
                if outcome["status"] in OUT_OF_TIME:
                    unfinished.setdefault(title, Part(share, {})).jobs[name] = jobs[name]
                yield title, name, outcome
            shares -= share
        parts = unfinished


def outcomes(jobs, seconds):
    """Yields each name with its job's findings and a status. A job that others wait for gets half the time left."""
    waiting, deadline = list(jobs), time.monotonic() + seconds
    context = multiprocessing.get_context("fork")
    while waiting and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        # Not a daemon, which may start no process: cuda-pathfinder starts one to look for the toolkit.
        child = context.Process(target=_work, args=([jobs[name] for name in waiting], theirs, ours))
        child.start()
        theirs.close()
        try:
            outcome = {"status": "passed"}
            while waiting and outcome["status"] == "passed":
                outcome = _next_outcome(ours, (deadline - time.monotonic()) / min(2, len(waiting)))
                yield waiting.pop(0), outcome
        finally:
            child.kill()
            child.join()
    for name in waiting:
        yield name, {"status": "not run"}


def _work(jobs, pipe, parents_end):
    parents_end.close()  # If the parent is killed, the next message then fails and ends this process.
    for job in jobs:
        try:
            found = job()
            for findings in found if inspect.isgenerator(found) else [found or {}]:
                pipe.send(findings)
        except Exception:
            pipe.send({"status": "failed", "error": traceback.format_exc(limit=-4)[-4000:]})
            return
        pipe.send({"status": "passed"})


def _next_outcome(pipe, seconds):
    outcome, start = {}, time.monotonic()
    while "status" not in outcome:
        try:
            outcome |= pipe.recv() if pipe.poll(max(0, start + seconds - time.monotonic())) else {"status": "timed out"}
        except EOFError:
            outcome |= {"status": "failed", "error": "its process died"}
    return outcome | {"job_seconds": round(time.monotonic() - start, 2)}
