"""``python -m tests.op_db [NAME ...]`` prints each entry that is not all right, and fails if a sample is wrong."""

import sys
from collections import Counter

import click

from tests.op_db.samples import REFUSED, RIGHT, WRONG, entries, outcome, samples, short_name, spread


@click.command()
@click.argument("names", nargs=-1)
@click.option("--device", default="reference", show_default=True)
@click.option("--dtype", "dtypes", multiple=True, default=["float32"], show_default=True)
@click.option("--most", default=0, help="Take at most so many samples of each entry.")
def main(names, device, dtypes, most):
    total = Counter()
    for dtype in dtypes:
        for name, entry in entries().items():
            if names and short_name(entry) not in names:
                continue
            results = [(outcome(entry, sample, device), sample) for sample in spread(samples(entry, dtype), most)]
            counts = Counter(result.verdict for result, _ in results)
            total += counts
            for verdict in (REFUSED, WRONG):
                for result, sample in [each for each in results if each[0].verdict == verdict][:1]:
                    print(f"{name} {dtype}: {counts[verdict]} of {len(results)} {verdict}: {result.detail}")
                    print(f"    {sample.summary()}")
    print(f"{total[RIGHT]} of {total.total()} right, {total[REFUSED]} refused, {total[WRONG]} wrong")
    sys.exit(bool(total[WRONG]))


main()
