"""Times the Loader beside other loaders, for `make bench`. docs/reference/benchmarks.md has the method."""

import argparse
import sys
import warnings
from functools import partial
from pathlib import Path

from airflow_torch.training import Loader
from benchmarks.loader_parts import baselines, measures, peers, report
from benchmarks.loader_parts.timing import rows_per_second, warm_medians
from benchmarks.workloads import WORKLOADS, Workload, write_packed, write_parquet

OTHERS = {
    report.LIMIT: baselines.index_select,
    "pyarrow loop": baselines.pyarrow_loop,
    "Lance": peers.lance,
    "Hugging Face datasets": peers.hugging_face,
    "TorchDistributor": peers.torch_distributor,
    "LitData": peers.litdata,
}
ROW_BY_ROW = ("TorchDistributor", "LitData")
MEMORY_ROWS = 2_000_000  # more than the blocks and the two windows that a loader holds


def rates(workload: Workload, folder: Path, others: list[str]) -> dict[str, float]:
    parquet = write_parquet(workload.name, folder)
    new_loader = partial(Loader, write_packed(workload.name, folder), batch_size=workload.batch_size)
    loader = new_loader()
    epochs = {report.OURS: lambda: loader, f"{report.OURS}, first epoch": new_loader}
    epochs |= {name: OTHERS[name](workload, parquet) for name in others}
    prefix = min(workload.rows, peers.PREFIX_ROWS)
    return warm_medians(
        {
            name: partial(rows_per_second, epoch, prefix if name in ROW_BY_ROW else workload.rows)
            for name, epoch in epochs.items()
        }
    )


def print_rates(folder: Path, others: list[str]) -> None:
    found = {}
    for name, workload in WORKLOADS.items():
        found[name] = rates(workload, folder, others)
        print(name, {loader: round(rate) for loader, rate in found[name].items()}, file=sys.stderr)
    print("\nThousand rows a second, and how many times as fast airflow-torch is:\n")
    print(report.table(found), flush=True)


def print_costs(folder: Path) -> None:
    table, tokens = WORKLOADS["table"], WORKLOADS["tokens"]
    packed, sequences = write_packed("table", folder), write_packed("tokens", folder)
    sizes = [write_packed("table", folder, rows) for rows in (10 * MEMORY_ROWS, MEMORY_ROWS)]
    in_memory = baselines.index_select(table, write_parquet("table", folder))
    step = measures.beside_a_step(packed, table.batch_size, in_memory)
    first = measures.first_batch(packed, table.batch_size)
    large, small = (measures.memory(dataset, table.batch_size) for dataset in sizes)
    bucketed, mixed = (measures.padding(sequences, tokens.batch_size, by) for by in ("tokens", None))
    print("\n| Measure | Found | Against | Ratio |\n|---|--:|--:|--:|")
    for name, found, against, scale, unit in [
        ("A training step with the loader, against without", step["with"], step["without"], 1e3, " ms"),
        ("The same with in-memory `index_select`", step["index_select"], step["without"], 1e3, " ms"),
        (
            "First batch after a resume at 90%, against a fresh one",
            first["resumed"],
            first["fresh"],
            1e3,
            " ms",
        ),
        ("The loader's memory at 10 times the rows", large, small, 1e-6, " MB"),
        ("Padding with `bucket_by`, against without", bucketed, mixed, 100, "%"),
    ]:
        print(
            f"| {name} | {found * scale:.3g}{unit} | {against * scale:.3g}{unit} | {found / against:.2f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data is kept between runs; about 12 GB")
    parser.add_argument("--only", choices=["rates", "costs"])
    parser.add_argument("--against", nargs="+", choices=list(OTHERS), default=list(OTHERS))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    if given.only != "costs":
        print_rates(given.folder, given.against)
    if given.only != "rates":
        print_costs(given.folder)
