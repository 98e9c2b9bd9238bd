"""Checks the NER example's scorer against the published F1 of an entrant of WNUT-17.

python -m benchmarks.ner_scorer DATA

DATA holds emerging.test.annotated and spinningbytes.txt, of github.com/leondz/emerging_entities_17
(CC BY 4.0; Derczynski, Nichols, van Erp and Limsopatham, 2017, and the people who labelled it).
"""

import argparse
import sys
from pathlib import Path

from airflow_torch.sources.conll import open_conll
from airflow_torch.storage.location import Location
from dags.scripts.ner_entities import score

PUBLISHED = "40.78"


def tags_in(file: Path) -> list[list[str]]:
    with file.open("rb") as stream, open_conll(stream, Location.parse(file), {}) as sentences:
        return [sentence.tags for sentence in sentences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    found = score(tags_in(data / "emerging.test.annotated"), tags_in(data / "spinningbytes.txt"))
    print(f"{found.correct} correct of {found.predicted} predicted and {found.gold} true entities")
    print(f"F1 {100 * found.f1:.2f}, published {PUBLISHED}")
    if f"{100 * found.f1:.2f}" != PUBLISHED:
        sys.exit("They differ.")


if __name__ == "__main__":
    main()
