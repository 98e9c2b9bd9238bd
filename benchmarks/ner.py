"""The NER example on WNUT-17, through `airflow dags test`.

python -m benchmarks.ner DATA [--set NAME=VALUE ...]   trains, and scores the dev file only
python -m benchmarks.ner DATA --test [--model URI]     also scores the test file; with a model, trains nothing

Leave out --test while tuning.

DATA holds the files of github.com/leondz/emerging_entities_17 (CC BY 4.0; Derczynski, Nichols, van Erp and
Limsopatham, 2017, and the people who labelled it).
"""

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from scripts.airflow_home import AirflowHome

CHECKOUT = Path(__file__).parents[1]
GOAL = 0.35


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def run_example(folder: Path, conf: dict[str, Any]) -> dict[str, Any]:
    home = AirflowHome(folder, CHECKOUT / "dags", env={"NO_COLOR": "1"})
    home.migrate()
    log_file = folder / "ner.log"
    print(f"Running the DAG 'ner'. Its log is {log_file}", flush=True)
    command = "dags", "test", "ner", "--conf", json.dumps(conf)
    with home.start(*command) as airflow, log_file.open("w", buffering=1) as log:
        log.writelines(airflow.stdout or ())
    if airflow.returncode:
        sys.exit(f"{log_file.read_text()[-6000:]}\nThe DAG failed.")
    return home.results("ner")["train"]


def show(trained: dict[str, Any]) -> None:
    history = map(json.loads, Path(trained["uri"], "metrics.jsonl").read_text().splitlines())
    for epoch, row in enumerate((row for row in history if "valid_f1" in row["metrics"]), start=1):
        print(f"epoch {epoch}: dev F1 {100 * row['metrics']['valid_f1']:.2f}")
    metrics = trained["metrics"]
    print(f"model {trained['model_uri']}")
    print(f"{trained['stats']['seconds']:.0f} s on {trained['world_size']} ranks")
    print(f"bias of O {metrics['outside_bias']}")
    for split in ("dev", "test"):
        if entities := metrics.get(f"{split}_entities"):
            figures = (
                f"{key} {100 * metrics[f'{split}_{key}']:.2f}" for key in ("f1", "precision", "recall")
            )
            print(f"{split}: {', '.join(figures)}, of {entities:,} entities")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--model", help="the model of an earlier run, with the same --set")
    parser.add_argument("--set", type=setting, nargs="+", default=[], help="fields of the DAG's form")
    parser.add_argument("--home", type=Path, default=CHECKOUT / ".tools/bench/ner", help="Airflow's folder")
    arguments = parser.parse_args()
    data = arguments.data.absolute()
    conf = {"train_file": str(data / "wnut17train.conll"), "dev_file": str(data / "emerging.dev.conll")}
    if arguments.test:
        conf["test_file"] = str(data / "emerging.test.annotated")
    if missing := [file for file in conf.values() if not Path(file).is_file()]:
        parser.error(f"{missing[0]} is missing. DATA must hold the files of WNUT-17.")
    scoring = {"start_from": arguments.model, "epochs": 0} if arguments.model else {}
    trained = run_example(arguments.home.absolute(), conf | dict(arguments.set) | scoring)
    show(trained)
    if arguments.test and trained["metrics"]["test_f1"] < GOAL:
        sys.exit(f"That is below the goal of {100 * GOAL:.0f}.")


if __name__ == "__main__":
    main()
