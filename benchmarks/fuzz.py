"""Fuzzes a reader. From the repository's root: python -m benchmarks.fuzz csv|conll --seconds 600"""

import argparse
import itertools
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from tests.support import conll, csv_forms


def main(seconds: float, first_seed: int, checks: Sequence[Callable[..., str]], *arguments: Path) -> int:
    outcomes: Counter[tuple[str, str]] = Counter()
    faults, end = 0, time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        if time.monotonic() > end or faults >= 10:
            break
        for check in checks:
            try:
                outcomes[check.__name__, check(random.Random(seed), *arguments)] += 1
            except Exception as error:
                faults += 1
                print(f"{check.__name__}, seed {seed}: {error!r:.1500}", flush=True)
    for (name, outcome), count in sorted(outcomes.items()):
        print(f"{name}: {count:,} {outcome}")
    print(f"{faults} faults, in {time.process_time():.0f} processor seconds")
    return int(faults > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=["csv", "conll"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    if given.reader == "conll":
        sys.exit(main(given.seconds, given.seed, conll.CHECKS))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(given.seconds, given.seed, csv_forms.CHECKS, Path(folder, "fuzzed.csv")))
