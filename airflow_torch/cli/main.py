"""Reads the arguments of `airflow-torch` and runs one command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from airflow_torch import __version__
from airflow_torch.errors import AirflowTorchError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _run(arguments)
    except (AirflowTorchError, OSError) as error:
        print(f"airflow-torch: {error}", file=sys.stderr)
        return 1


def _run(arguments: argparse.Namespace) -> int:
    # Imported late: doctor must run where the libraries that inspect needs are broken.
    if arguments.command == "doctor":
        from airflow_torch.cli.doctor import doctor

        clusters = arguments.spark_conn_id, arguments.slurm_conn_id, arguments.kubernetes_conn_id
        return 0 if doctor(arguments.workspace, arguments.storage_conn_id, *clusters) else 1

    if arguments.command == "manifests":
        from airflow_torch.cli.manifests import render_manifests

        print(render_manifests(arguments.dag_file.absolute(), arguments.task_id), end="")
        return 0

    if arguments.command == "copy":
        from airflow_torch.datasets.copying import copy_dataset
        from airflow_torch.sources.open_dataset import open_dataset
        from airflow_torch.storage.location import Location

        copied = copy_dataset(open_dataset(arguments.uri), Location.parse(arguments.target))
        print(f"Copied {sum(copied.rows.values()):,} rows to {copied.folder}.")
        return 0

    from airflow_torch.cli.inspect import inspect

    print(inspect(arguments.uri, as_json=arguments.json, as_code=arguments.code))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="airflow-torch",
        description="Check a host or a cluster, inspect a dataset or a model, or copy a dataset.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    doctor = commands.add_parser("doctor", help="check that this host can run the operators")
    doctor.add_argument("--workspace", metavar="URI", help="check this workspace, not the configured one")
    doctor.add_argument(
        "--spark-conn-id", metavar="ID", help="check this connection, its nodes and their GPUs"
    )
    doctor.add_argument(
        "--slurm-conn-id",
        metavar="ID",
        nargs="?",
        const="",
        help="check Slurm over this SSH connection; with no ID, on this host",
    )
    doctor.add_argument(
        "--kubernetes-conn-id",
        metavar="ID",
        nargs="?",
        const="",
        help="check this connection's rights; with no ID, those of this pod or of ~/.kube/config",
    )
    doctor.add_argument("--storage-conn-id", metavar="ID", help="reach the workspace with these credentials")

    inspect = commands.add_parser(
        "inspect", help="show a dataset's splits and columns, or a model's origin and code"
    )
    inspect.add_argument(
        "uri", metavar="URI", help="a result's uri or model_uri, a model's folder, or a path to Parquet"
    )
    inspect.add_argument("--json", action="store_true", help="print one JSON document")
    inspect.add_argument("--code", action="store_true", help="print the code that loading a model would run")

    copy = commands.add_parser("copy", help="copy a dataset, with all its parts, into one new folder")
    copy.add_argument("uri", metavar="URI", help="the uri in an operator's result")
    copy.add_argument("target", metavar="TARGET", help="a new or empty folder, on any store")

    manifests = commands.add_parser("manifests", help="print what a task would create on Kubernetes")
    manifests.add_argument("dag_file", metavar="DAG_FILE", type=Path)
    manifests.add_argument("task_id", metavar="TASK", help="its id, or DAG.TASK where several DAGs have it")
    return parser
