"""Runs the flights DAG through an Airflow of its own, and prints the model's path and score."""

import re
import sys
from pathlib import Path

from scripts.airflow_home import AirflowHome

_LOG_LINE = re.compile(r"\S+ \[(\w+)\s*\] (.*?)\s+\[([\w.]+)\]( .*)?")


def main(folder: Path) -> int:
    # This run registers every example, and `make ui` finds them as it leaves them.
    env = {"NO_COLOR": "1", "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False"}
    home = AirflowHome(folder, Path(__file__).parents[1] / "dags", env=env)
    home.migrate_once()

    print("Running the DAG 'flights'", flush=True)
    log_file = folder / "demo.log"
    with home.start("dags", "test", "flights") as airflow, log_file.open("w") as log:
        for line in airflow.stdout or ():
            log.write(line)
            # Airflow's own lines are in the file, and so is a line for each of the CSV's columns.
            match = _LOG_LINE.fullmatch(line.rstrip())
            if match and "airflow_torch" in match[3] and not match[2].startswith("CSV "):
                print(f"  {match[2]}", flush=True)
    if airflow.returncode:
        print(log_file.read_text()[-6000:], f"The DAG failed. Its whole log is {log_file}", file=sys.stderr)
        return 1

    trained = home.results("flights")["train"]
    print(f"model {trained['model_uri']}")
    print(f"validation AUC {trained['metrics']['valid_auc']:.4f}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
