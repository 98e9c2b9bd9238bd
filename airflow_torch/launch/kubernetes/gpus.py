"""A cluster's GPUs as its scheduler sees them. It takes the right to list nodes, and all pods."""

from collections import defaultdict
from collections.abc import Mapping

from airflow_torch.gpu.devices import HEALTHY, Inventory, counted_inventory
from airflow_torch.launch.kubernetes.api import KubernetesApi
from airflow_torch.launch.kubernetes.manifests import GPU


def read_inventories(api: KubernetesApi, node_selector: Mapping[str, str]) -> list[Inventory]:
    selector = ",".join(f"{name}={value}" for name, value in node_selector.items())
    nodes = api.request("GET", "/api/v1/nodes", labelSelector=selector)["items"]
    alive = "status.phase!=Succeeded,status.phase!=Failed"
    holders: dict[str, list[str]] = defaultdict(list)  # by node, one for each GPU that is taken
    for pod in api.request("GET", "/api/v1/pods", fieldSelector=alive)["items"]:
        limits = (one.get("resources", {}).get("limits", {}) for one in pod["spec"]["containers"])
        name = "{namespace}/{name}".format(**pod["metadata"])
        holders[pod["spec"].get("nodeName")] += [name] * sum(int(one.get(GPU, 0)) for one in limits)
    inventories = []
    for node in nodes:
        name, labels, status = node["metadata"]["name"], node["metadata"].get("labels", {}), node["status"]
        is_ready = any((one["type"], one["status"]) == ("Ready", "True") for one in status["conditions"])
        health = "on a cordoned node" if node["spec"].get("unschedulable") else HEALTHY
        inventories.append(
            counted_inventory(
                name,
                int(status["allocatable"].get(GPU, 0)),
                holders[name],
                # NVIDIA's feature discovery sets these labels.
                model=labels.get(f"{GPU}.product", "unknown"),
                memory=int(labels.get(f"{GPU}.memory", 0)) << 20,
                health=health if is_ready else "on a node that is not ready",
            )
        )
    return inventories
