"""A namespace whose account has only our Role, with MinIO for its workspace, and a pod that has torch."""

import json
from contextlib import contextmanager
from pathlib import Path

from airflow_torch.storage.location import Location
from tests.support.airflow_cli import CHECKOUT
from tests.support.cluster import python_with
from tests.support.kubernetes import kubernetes_cluster
from tests.support.quick_start import quick_python_path

ROLE = CHECKOUT / "docker/kubernetes/role.yaml"
DAGS = Path(__file__).with_name("dags")


class Team:
    name = "team"

    def __init__(self, cluster, store, shared):
        self.cluster, self.store = cluster, store
        cluster.new_namespace(self.name, rbac=ROLE)
        # As in docker/kubernetes/Dockerfile.
        libraries = ["torch", "numpy", "pyarrow", "safetensors", "xxhash", "s3fs"]
        python = python_with(cluster.folder.parent / "python", libraries)
        self.pod = cluster.pod_template(shared)
        variables = {
            "PATH": f"{python.parent}:/usr/bin:/bin",
            "PYTHONPATH": quick_python_path(cluster.folder.parent),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.pod["spec"]["containers"][0]["env"] = [{"name": k, "value": v} for k, v in variables.items()]
        self.env = {
            "AIRFLOW_CONN_CLUSTER": cluster.connection(self.name),
            "AIRFLOW_CONN_STORE": store.connection,
            "POD_TEMPLATE": json.dumps(self.pod),
        }

    def get(self, kind, *args):
        return self.cluster.get(kind, self.name, *args)

    def left(self):
        """What the namespace holds of ours."""
        found = self.get(
            "jobs,pods,services,secrets", "--selector=app.kubernetes.io/managed-by=airflow-torch"
        )
        return [f"{one['kind']} {one['metadata']['name']}" for one in found]

    def stored(self, pattern):
        return [
            file.location
            for file in Location.parse(f"{self.store.uri}/{pattern}", self.store.options).files()
        ]

    def jobs_of(self, run_id):
        """The names of all Jobs that a DAG run has had, by their events, which outlast them."""
        records = self.stored(f"airflow/runs/*/{run_id}*/**/record.json")
        names = {file.read_json()["handle"]["name"] for file in records}
        return names & {event["involvedObject"]["name"] for event in self.get("events")}

    def fetch(self, result, folder):
        """With its model and its history in a local folder."""
        Location.parse(result["model_uri"], self.store.options).download(folder / "model.safetensors")
        Location.parse(f"{result['uri']}/metrics.jsonl", self.store.options).download(
            folder / "metrics.jsonl"
        )
        return {**result, "uri": folder, "model_uri": folder / "model.safetensors"}


@contextmanager
def running_team(folder, shared):
    """The pods see `shared`, which `folder` must lie in."""
    with kubernetes_cluster(folder) as cluster, cluster.minio() as store:
        yield Team(cluster, store, shared)
