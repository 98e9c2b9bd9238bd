"""The comparison of 200 stored runs against one task's tab: `python -m benchmarks.compare`.

On a real Airflow with PostgreSQL, in Chromium with a warm cache. Each run has the reports of a prepare, a
training and a publish, and an asset event. The training's has 7 curves, in 56 of the 64 kB that it may take.
The clock runs from the start of the navigation to the first frame that has all the table's rows, or the tab's
charts: once through Airflow's page, and once with our frame alone.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import interleaved
from scripts.ui import serve
from tests.support.airflow_cli import CHECKOUT, home_on_postgres
from tests.support.browser import chromium, watched_page
from tests.support.servers import free_port
from tests.ui.airflow_ui import SETTINGS, AirflowUi
from tests.ui.stored import StoredDag, contest, training

DAG = "stored_many"
METRICS = ("loss", "accuracy", "grad_norm", "learning_rate", "valid_loss", "valid_accuracy", "valid_auc")
_IS_THERE = """([selector, count]) => {
  const ours = document.querySelector("iframe[title=Torch]")?.contentDocument ?? document;
  if (ours.querySelectorAll(selector).length < count) return false;
  return new Promise((done) => requestAnimationFrame(() => done(performance.now())));
}"""


@contextmanager
def airflow(folder: Path) -> Iterator[AirflowUi]:
    (dags := folder / "dags").mkdir()
    shutil.copy(CHECKOUT / "tests/ui/dags/stored_cases.py", dags)
    with home_on_postgres(folder, dags, SETTINGS) as home, serve(home, free_port()) as (url, _):
        yield AirflowUi(home, url)


def store_runs(ui: AirflowUi, runs: int) -> int:
    """Gives the size of a training's report."""
    dag, random = StoredDag(ui, DAG), np.random.default_rng(0)
    dataset = json.loads((CHECKOUT / "tests/formats/v1/reports/dataset.json").read_text())
    for day in range(1, runs + 1):
        curves = {name: random.random(1500).tolist() for name in METRICS}
        settings = {f"option_{n}": str(random.integers(4) if n < 4 else n) for n in range(20)}
        report = training(name := f"day{day}", curves, settings, room=62_000)
        dag.add_run(day)
        dag.store(day, "prepare", dataset)
        dag.store(day, "train", report)
        dag.store(day, "publish", contest(name, "valid_auc", "max", curves["valid_auc"][-1]))
        dag.publish("stored-many-model", name, day)
    return len(json.dumps(report))


def load(page: Any, url: str, selector: str, count: int) -> float:
    page.goto("about:blank")
    page.wait_for_timeout(1000)  # for the server to finish what the last page asked
    page.goto(url, wait_until="commit")
    return page.wait_for_function(_IS_THERE, arg=[selector, count]).json_value()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, airflow(Path(folder)) as ui, chromium() as browser:
        size, run = store_runs(ui, options.runs), f"day{options.runs}"
        table, tab = (".trainings tbody tr", options.runs), (".charts canvas", len(METRICS))
        ways = {
            "Through Airflow's page": (
                f"dags/{DAG}/plugin/torch-compare",
                f"dags/{DAG}/runs/{run}/tasks/train/plugin/torch",
            ),
            "Our frame alone": (
                f"airflow-torch/index.html?dag={DAG}",
                f"airflow-torch/index.html?dag={DAG}&run={run}&task=train",
            ),
        }
        print(f"{options.runs} runs, each with a training's report of {size:,} bytes")
        with watched_page(browser, ui.url) as page:
            ui.log_in(page)
            for way, (of_table, of_tab) in ways.items():
                loads = [partial(load, page, f"{ui.url}/{of_table}", *table)]
                loads.append(partial(load, page, f"{ui.url}/{of_tab}", *tab))
                interleaved(1, *loads)  # fills the caches
                many, one = interleaved(options.rounds, *loads)
                print(f"{way}: the table {many:.0f} ms, the tab {one:.0f} ms, {many / one:.2f} times")


if __name__ == "__main__":
    main()
