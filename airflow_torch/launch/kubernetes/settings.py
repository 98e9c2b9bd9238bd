"""Checks a rendered `Kubernetes`, and reads its pod template."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_bytes, as_float, is_unset, must_be
from airflow_torch.settings.launchers import Kubernetes

CONTAINER = "torch"
_MOST_TEMPLATE_BYTES = 256 << 10
_LEAST_MEMORY = 16 << 20


@dataclass(frozen=True)
class KubernetesSettings:
    conn_id: str | None
    namespace: str | None
    queue: str | None
    resources: dict[str, str]
    container: dict[str, Any] = field(repr=False)  # the template's part of ours, with the image
    sidecars: list[dict[str, Any]] = field(repr=False)
    pod: dict[str, Any] = field(repr=False)  # the template's metadata and spec, without those containers


def check_kubernetes(given: Kubernetes, dag_folder: Path) -> KubernetesSettings:
    template = _read_template(given.pod_template, dag_folder)
    spec = template["spec"]
    containers = spec.pop("containers", None) or []
    # Airflow's own pod templates call the main one "base".
    mine = [one for one in containers if one.get("name") in (CONTAINER, "base") or not one.get("image")]
    if not mine and len(containers) == 1 and (is_unset(given.image) or given.image == containers[0]["image"]):
        mine = containers
    if len(mine) > 1:
        raise ConfigurationError(
            f'pod_template has several containers that may be the ranks\'. Name that one "{CONTAINER}", and '
            "give each other one a name and an image."
        )
    container = {
        **(mine[0] if mine else {}),
        **({} if is_unset(given.image) else {"image": str(given.image)}),
    }
    resources = {} if is_unset(given.cpus_per_node) else {"cpu": _as_cpus(given.cpus_per_node)}
    if not is_unset(given.memory_per_node):
        resources["memory"] = _as_memory(given.memory_per_node)
    conn_id, namespace, queue = (
        None if is_unset(text) else str(text) for text in (given.conn_id, given.namespace, given.queue)
    )
    namespace = namespace or template["metadata"].get("namespace")
    if namespace and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        raise must_be("namespace", "lower-case letters, digits and dashes", namespace)
    sidecars = [one for one in containers if one not in mine]
    return KubernetesSettings(conn_id, namespace, queue, resources, container, sidecars, template)


def _read_template(given: Any, dag_folder: Path) -> dict[str, Any]:
    """A pod, or only its spec."""
    if is_unset(given):
        given = {}
    if isinstance(given, str | os.PathLike):
        given = _read_yaml(dag_folder / given)
    if not isinstance(given, Mapping):
        raise must_be("pod_template", "a pod as a dict, or the path of its YAML file", type(given).__name__)
    if given.get("kind", "Pod") != "Pod":
        raise must_be("pod_template", "a Pod", given["kind"])
    pod = _copy(given)
    if not pod.keys() & {"spec", "metadata", "kind"}:
        pod = {"spec": pod}
    pod = {part: pod.get(part) or {} for part in ("metadata", "spec")}
    is_right = all(isinstance(part, dict) for part in pod.values())
    containers = is_right and (pod["spec"].get("containers") or [])
    if not (isinstance(containers, list) and all(isinstance(one, dict) for one in containers)):
        raise ConfigurationError("pod_template's metadata and spec must be dicts, and its containers a list.")
    return pod


def _copy(template: Mapping[str, Any]) -> dict[str, Any]:
    """Piece by piece, since YAML's aliases can make a small file endless."""
    text = ""
    for piece in json.JSONEncoder(default=str).iterencode(dict(template)):
        text += piece
        if len(text) > _MOST_TEMPLATE_BYTES:
            raise ConfigurationError(f"pod_template is larger than {_MOST_TEMPLATE_BYTES >> 10} KiB.")
    return json.loads(text)


def _read_yaml(file: Path) -> Any:
    import yaml

    if not file.is_file() or file.stat().st_size > _MOST_TEMPLATE_BYTES:
        raise ConfigurationError(
            f"pod_template must be a dict, or a YAML file of at most {_MOST_TEMPLATE_BYTES >> 10} KiB, "
            f"relative to the DAG file or absolute; {str(file)[:300]} is not."
        )
    try:
        documents = [one for one in yaml.safe_load_all(file.read_bytes()) if one is not None]
    except yaml.YAMLError as error:
        raise ConfigurationError(f"The pod_template {file} is not valid YAML: {error}") from None
    if len(documents) != 1:
        raise ConfigurationError(
            f"The pod_template {file} must hold one pod, and has {len(documents)} parts."
        )
    return documents[0]


def _as_cpus(value: Any) -> str:
    if re.fullmatch(r"\d+m", text := str(value).strip()):
        return text
    return f"{as_float('cpus_per_node', value, minimum=0.001):g}"


def _as_memory(value: Any) -> str:
    if re.fullmatch(r"\d+(\.\d+)?[KMGT]i", text := str(value).strip()):
        return text
    if (size := as_bytes("memory_per_node", value)) < _LEAST_MEMORY:
        raise must_be("memory_per_node", 'a size with its unit, such as "64Gi"', value)
    return f"{math.ceil(size / (1 << 20))}Mi"
