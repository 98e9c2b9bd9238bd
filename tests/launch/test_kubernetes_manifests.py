"""What needs no cluster: the arguments, the template, and the manifests that they become."""

import base64
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from airflow_torch import Kubernetes
from airflow_torch.cli.main import main
from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.kubernetes import manifests
from airflow_torch.launch.kubernetes.api import RIGHTS
from airflow_torch.launch.kubernetes.settings import check_kubernetes
from airflow_torch.node import delivery
from tests.support.airflow_cli import CHECKOUT

SHAPE = manifests.JobShape("torch-train-0", {"dag": "fares", "map_index": -1}, 2, 4, 30, None)


def pod(folder=None, **arguments):
    settings = check_kubernetes(Kubernetes(**{"image": "torch:1", **arguments}), folder)
    return manifests.job_manifest(SHAPE, settings)["spec"]["template"]


def test_ours_is_merged_over_the_template():
    mine = {
        "name": "base",
        "image": "old",
        "args": ["x"],
        "resources": {"limits": {"cpu": "1", "rdma/hca": "1"}},
    }
    spec = {"containers": [{"name": "logs", "image": "shipper"}, mine], "restartPolicy": "Always"}
    spec |= {"serviceAccountName": "trainer", "automountServiceAccountToken": True}

    made = pod(pod_template={"metadata": {"labels": {"team": "a"}}, "spec": spec}, cpus_per_node="8")

    [container], [sidecar] = made["spec"]["containers"], made["spec"]["initContainers"]
    assert (container["name"], container["image"], container.get("args")) == ("torch", "torch:1", None)
    assert container["resources"]["limits"] == {"cpu": "8", "rdma/hca": "1", "nvidia.com/gpu": "4"}
    assert sidecar == {"name": "logs", "image": "shipper", "restartPolicy": "Always"}
    assert (made["spec"]["restartPolicy"], made["spec"]["automountServiceAccountToken"]) == ("Never", True)
    assert made["metadata"]["labels"].items() >= {"team": "a", "airflow-torch/dag": "fares"}.items()


@pytest.mark.parametrize(
    "text",
    [
        "apiVersion: v1\nkind: Pod\nspec:\n  nodeSelector: {pool: gpu}\n",
        "\ufeff---\r\n# only the spec\r\nnodeSelector:\r\n  pool: gpu\r\n---\r\n",
        '{"metadata": null, "spec": {"nodeSelector": {"pool": "gpu"}, "volumes": null, "containers": null}}',
    ],
)
def test_a_template_file_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "pod.yaml").write_bytes(text.encode())

    assert pod(tmp_path, pod_template="pod.yaml") == pod(pod_template={"nodeSelector": {"pool": "gpu"}})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"image": "None"}, "needs an image"),
        ({"namespace": "My Team"}, "namespace must be lower-case"),
        ({"memory_per_node": 4000}, "memory_per_node must be a size with its unit"),
        ({"pod_template": "missing.yaml"}, "missing.yaml is not"),
        ({"pod_template": {"kind": "Job", "spec": {}}}, "pod_template must be a Pod, not 'Job'"),
        ({"pod_template": {"containers": {"name": "torch"}}}, "its containers a list"),
        ({"pod_template": {"containers": [{"name": "a"}, {"name": "b"}]}}, 'Name that one "torch"'),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        pod(tmp_path, **arguments)


def test_a_template_whose_aliases_multiply_is_refused(tmp_path):
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
    (tmp_path / "pod.yaml").write_text("\n".join(["a0: &a0 x", *levels]))

    with pytest.raises(ConfigurationError, match="pod_template is larger than"):
        pod(tmp_path, pod_template="pod.yaml")


@given(st.text(max_size=300), st.text(max_size=3))
def test_any_id_gives_a_valid_label_of_its_own(text, more):
    label = manifests.label_value(text)

    assert re.fullmatch(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?", label)
    assert (manifests.label_value(text + more) == label) == (not more)


def test_the_package_and_the_longest_job_fit_in_a_secret():
    secret = manifests.secret_manifest(SHAPE, "uid", "x" * delivery.MOST_BYTES, delivery.pack_for_nodes())

    assert sum(len(base64.b64decode(value)) for value in secret["data"].values()) < 1 << 20


def test_the_role_grants_what_is_checked_and_no_more():
    role, _ = yaml.safe_load_all((CHECKOUT / "docker/kubernetes/role.yaml").read_text())
    rules = ((rule["apiGroups"], rule["resources"], rule["verbs"]) for rule in role["rules"])

    assert {
        (group, name, verb) for [group], names, verbs in rules for name in names for verb in verbs
    } == set(RIGHTS)


def test_the_command_prints_a_tasks_manifests_without_the_secrets_content(capsys):
    dag_file = str(CHECKOUT / "dags/on_kubernetes.py")

    assert main(["manifests", dag_file, "train"]) == 0
    job, service, secret = yaml.safe_load_all(capsys.readouterr().out)
    assert (job["spec"]["completions"], job["spec"]["template"]["spec"]["containers"][0]["image"]) == (
        2,
        "torch-node:1",
    )
    assert (service["spec"]["clusterIP"], set(secret["data"].values())) == ("None", {""})
    assert main(["manifests", dag_file, "trian"]) == 1
    assert "Did you mean 'train'" in capsys.readouterr().err
