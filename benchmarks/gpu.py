"""Checks a GPU, and races training steps on it against PyTorch. It writes its JSON after every job."""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

if not __package__:  # Run as a script from a bare checkout.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.jobs import OUT_OF_TIME, Part, in_turn
from benchmarks.on_gpu import checks, host, races


def all_parts(tiny):
    """The most telling come first."""
    return {
        "device": Part(2, {"self-test": partial(checks.self_test, tiny)}),
        "races": Part(5, races.jobs(tiny)),
        "kernels": Part(2, checks.kernel_jobs(tiny)),
        "conformance": Part(2, checks.conformance_jobs(tiny)),
    }


def chosen(parts, names):
    known = {*parts, *(name for part in parts.values() for name in part.jobs)}
    if unknown := [name for name in names if name not in known]:
        raise LookupError(f"no part or job is called {unknown[0]!r}: --list prints the names")
    kept = {
        title: Part(share, {name: job for name, job in jobs.items() if title in names or name in names})
        for title, (share, jobs) in parts.items()
    }
    return {title: part for title, part in kept.items() if part.jobs}


def run(parts, seconds, output):
    """Returns how many jobs have each status."""
    report = {title: {name: {"status": "not run"} for name in part.jobs} for title, part in parts.items()}
    _save(report, output)
    for title, name, outcome in in_turn(parts, seconds):
        before = report[title][name]
        if outcome["status"] in OUT_OF_TIME and outcome.get("job_seconds", 0) <= before.get("job_seconds", 0):
            continue  # The first try got further.
        report[title][name] = outcome
        _save(report, output)
        if title != "conformance" or outcome["status"] != "passed":
            details = [outcome.get("summary"), *outcome.get("error", "").strip().splitlines()[-1:]]
            print(": ".join(filter(None, [name, outcome["status"], *details])), flush=True)
        # If no kernel runs, every other job would fail for the same reason. One wrong kernel leaves much to learn.
        if title == "device" and outcome["status"] == "failed" and not outcome.get("working"):
            break
    return Counter(outcome["status"] for part in report.values() for outcome in part.values())


def _save(report, output):
    """In one step, so that a run that is killed leaves a whole file."""
    draft = output.with_name(output.name + ".part")
    draft.write_text(json.dumps(report, indent=1))
    draft.replace(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--only", action="append", metavar="NAME", help="run this job or part; may be repeated")
    parser.add_argument("--list", action="store_true", help="print the names of the parts and their jobs")
    parser.add_argument("--seconds", type=float, default=540, help="stop after so long (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="small jobs with PyTorch on the CPU, for the emulator")
    options = parser.parse_args()
    host.prepare()
    parts = all_parts(options.tiny)
    try:
        parts = chosen(parts, options.only or parts)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        for title, part in parts.items():
            print(title, *part.jobs, sep="\n  ")
        return 0
    options.output.parent.mkdir(parents=True, exist_ok=True)
    statuses = run(parts, options.seconds, options.output)
    print(*(f"{count} {status}" for status, count in statuses.items()), sep=", ", end=f"; see {options.output}\n")
    return int(set(statuses) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
