"""What the launcher needs of a cluster's API. `hooks.kubernetes` gives it."""

from typing import Any, Protocol

from airflow_torch.errors import ConfigurationError

# Group, resource and verb. docker/kubernetes/role.yaml grants these, and no more.
RIGHTS = [
    *(("batch", "jobs", verb) for verb in ("create", "get", "patch", "delete")),
    ("", "namespaces", "get"),
    ("", "secrets", "create"),
    ("", "services", "create"),
    ("", "pods", "list"),
    ("", "pods/log", "get"),
    ("", "events", "list"),
]
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class RefusedError(ConfigurationError):
    """The API server has understood a request, and says no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes refuses ({status}): {message}")
        self.status = status


class KubernetesApi(Protocol):
    namespace: str  # that of the connection

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Returns JSON, or the text of a log. Raises RefusedError, or BackEndUnreachableError."""


def check_rights(api: KubernetesApi, namespace: str) -> None:
    """Up front, since a missing one would show only once a job could no longer be followed or stopped."""
    missing = []
    for group, name, verb in RIGHTS:
        resource, _, subresource = name.partition("/")
        asked = {"namespace": namespace, "group": group, "resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": {**asked, "verb": verb}}}
        if not api.request("POST", _REVIEWS, review)["status"]["allowed"]:
            missing.append(f"{verb} {name}")
    if missing:
        raise ConfigurationError(
            f"Kubernetes forbids the connection's account to {', '.join(missing)} in the namespace "
            f"{namespace}. Bind it to the Role in airflow-torch's docker/kubernetes/role.yaml."
        )
