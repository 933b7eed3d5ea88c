"""Checks every model, or those that are named, and prints the table of docs/pytorch.md."""

import argparse
import sys

import tapegraph as tg
from tests.zoo.models import MODELS, PRETRAINED


def main():
    models = {model.name: model for model in (*MODELS, *PRETRAINED)}
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if unknown := set(options.names) - models.keys():
        parser.error(f"there is no {min(unknown)!r}, only {', '.join(models)}")
    print("| Model | From | Free sizes | Tensors that move | Error of predictions | Error of the change |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    failed = False
    for model in (models[name] for name in options.names or models):
        try:
            errors = model.check(options.device)
            result = f"{errors.moved} | {errors.prediction:.0e} | {errors.training:.0e}"
        except (AssertionError, tg.TapeError) as error:
            print(f"{model.name}: {error}", file=sys.stderr)
            result, failed = "failed | |", True
        print(f"| {model.name} | {model.library} | {', '.join(model.free)} | {result} |", flush=True)
    sys.exit(failed)


main()
