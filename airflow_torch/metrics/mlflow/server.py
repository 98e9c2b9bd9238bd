"""An MLflow tracking server, through its REST API.

MLflow's own client takes its credentials, timeouts and retries from the environment. The ranks would inherit
that, and a triggerer has only one for all its connections.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import requests

from airflow_torch.errors import AirflowTorchError

_TIMEOUT_SECONDS = (5, 30)  # to connect, and to answer


class MlflowError(AirflowTorchError):
    """`code` is MLflow's `error_code`, if it has answered with one."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Server:
    conn_id: str
    url: str
    login: str | None = None
    secret: str | None = field(default=None, repr=False)  # the login's password, or without one a token
    verify: bool | str = True  # or a file of certificates

    def get(self, path: str, **fields: Any) -> dict[str, Any]:
        return self._call("GET", path, params=fields)

    def post(self, path: str, **fields: Any) -> dict[str, Any]:
        return self._call("POST", path, json=fields)

    def experiment_id(self, name: str) -> str:
        """It is made if there is none of that name."""
        try:
            found = self.get("experiments/get-by-name", experiment_name=name)["experiment"]
        except MlflowError as error:
            if error.code != "RESOURCE_DOES_NOT_EXIST":
                raise
            try:
                return str(self.post("experiments/create", name=name)["experiment_id"])
            except MlflowError as other:  # another task was faster
                if other.code != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self.get("experiments/get-by-name", experiment_name=name)["experiment"]
        if found.get("lifecycle_stage") == "deleted":
            raise MlflowError(f"MLflow's experiment {name!r} was deleted. Restore it.")
        return str(found["experiment_id"])

    def runs_tagged(self, experiment_id: str, tag: str, value: str) -> Iterator[dict[str, Any]]:
        query = {"experiment_ids": [experiment_id], "filter": f"tags.`{tag}` = '{value}'"}
        while True:
            page = self.post("runs/search", **query)
            yield from page.get("runs", ())
            if not page.get("next_page_token"):
                return
            query["page_token"] = page["next_page_token"]

    def client_environment(self) -> dict[str, str]:
        """For a process of its own that uses MLflow's client."""
        names = {"URI": self.url, "USERNAME": self.login, "PASSWORD" if self.login else "TOKEN": self.secret}
        if self.verify is not True:
            names |= {"SERVER_CERT_PATH": self.verify} if self.verify else {"INSECURE_TLS": "true"}
        return {f"MLFLOW_TRACKING_{name}": value for name, value in names.items() if value}

    def _call(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        where, url = f"MLflow at {self.url}", f"{self.url}/api/2.0/mlflow/{path}"
        try:
            reply = requests.request(
                method, url, auth=self._sign, verify=self.verify, timeout=_TIMEOUT_SECONDS, **content
            )
        except OSError as error:
            raise MlflowError(f"{where} does not answer ({type(error).__name__}).") from None
        if reply.status_code in (401, 403):
            raise MlflowError(
                f"{where} refuses access (HTTP {reply.status_code}). Check the connection {self.conn_id!r}."
            )
        try:
            answer = dict(reply.json())
        except (TypeError, ValueError):
            raise MlflowError(f"{where} answers HTTP {reply.status_code}, and not with its API.") from None
        if not reply.ok:
            message = f"{where} answers HTTP {reply.status_code}: {answer.get('message')!s:.500}"
            raise MlflowError(message, answer.get("error_code"))
        return answer

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.login:
            return requests.auth.HTTPBasicAuth(self.login.encode(), (self.secret or "").encode())(request)
        if self.secret:
            request.headers["Authorization"] = f"Bearer {self.secret}"
        return request


def as_pairs(values: Mapping[str, str]) -> list[dict[str, str]]:
    """Tags and parameters, as the API has them."""
    return [{"key": key, "value": value} for key, value in values.items()]


def tags_of(run: Mapping[str, Any]) -> dict[str, str]:
    return {tag["key"]: tag.get("value", "") for tag in run["data"].get("tags", ())}
