"""Calls a cluster's API, through the hook of Airflow's Kubernetes provider."""

import json
import logging
import threading
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import AirflowNotFoundException
from airflow_torch.launch.kubernetes.api import RefusedError
from airflow_torch.launch.launcher import BackEndUnreachableError

_TIMEOUT_SECONDS = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The hook passes each connection through the client's global settings, and a triggerer has many at once.
_connecting = threading.Lock()


class KubernetesClient:
    """:param conn_id: with None, kubernetes_default, or this pod's account, or ~/.kube/config"""

    def __init__(self, conn_id: str | None) -> None:
        self._conn_id = conn_id
        hook = self._connect()
        own = _OWN_NAMESPACE.read_text().strip() if hook.is_in_cluster and _OWN_NAMESPACE.exists() else None
        self.namespace: str = hook.get_namespace() or own or "default"
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)  # we say once that it is away

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        try:
            return self._request(method, path, body, query)
        except RefusedError as error:
            if error.status != 401:
                raise
        self._connect()  # its token has expired, and the connection may have a new one
        return self._request(method, path, body, query)

    def _connect(self) -> Any:
        try:
            from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
            from kubernetes import config, dynamic
        except ImportError:
            raise ConfigurationError(
                "The Kubernetes launcher needs Airflow's provider. Install airflow-torch[kubernetes]."
            ) from None
        hook = KubernetesHook(conn_id=self._conn_id)
        try:
            with _connecting:
                connected = hook.api_client
        except AirflowNotFoundException:
            raise ConfigurationError(
                f"There is no connection {self._conn_id!r}. Add one of type kubernetes."
            ) from None
        except config.ConfigException as error:
            raise ConfigurationError(f"Cannot tell how to reach Kubernetes: {error} Check conn_id.") from None
        # The typed client would check a pod template against its own idea of Kubernetes' version.
        self._client = dynamic.DynamicClient(connected, discoverer=lambda *_: None)
        return hook

    def _request(self, method: str, path: str, body: Any, query: dict[str, Any]) -> Any:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        options = {
            "query_params": list(query.items()),
            "_request_timeout": _TIMEOUT_SECONDS,
            "serialize": False,
        }
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            text = self._client.request(method, path, body, content_type=content_type, **options).data
            return text.decode(errors="replace") if path.endswith("/log") else json.loads(text)
        except ApiException as error:
            status, text = error.status, error.body or error.reason or ""
        except (HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(f"Kubernetes' certificate is not trusted: {error}") from None
            raise BackEndUnreachableError(f"Kubernetes does not answer: {error}") from None
        try:
            message = json.loads(text)["message"]
        except (ValueError, KeyError):  # from a proxy
            message = str(text)[:300]
        if status in (0, 408, 429) or status >= 500:
            raise BackEndUnreachableError(f"Kubernetes answers with {status}: {message}")
        raise RefusedError(status, message)
