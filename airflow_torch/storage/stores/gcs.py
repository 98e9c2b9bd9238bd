"""Google Cloud Storage through gcsfs. google-auth renews a token in each process, from what made it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.retries import ExpiredCredentialsError, StoreRefusedError, http_status
from airflow_torch.storage.stores.base import ClientLibrary, FsspecStore, endpoint_options

# Not gcsfs's options. The last is a token that Airflow's hook has made, and that no node can renew.
CHAIN, SCOPES, ACCESS_TOKEN = "impersonation_chain", "scopes", "access_token"

_DEFAULT_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GcsStore(FsspecStore):
    library = ClientLibrary(module="gcsfs", package="gcsfs", extra="gcs")

    def translate_error(self, error: Exception) -> Exception | None:
        if isinstance(error, FileNotFoundError) and str(error) == f"b/{self.path.partition('/')[0]}/o":
            return StoreRefusedError(
                f"The bucket of {self.uri} does not exist. Create it, or check its name."
            )
        if http_status(error) == 401 and ACCESS_TOKEN in self.options:
            return ExpiredCredentialsError(
                f"The access token for {self.uri} has expired. To have it renewed within a try, give "
                "storage_conn_id a key in keyfile_dict, or use each host's own identity."
            )
        if http_status(error) == 401 or str(error).startswith("Forbidden"):
            return self._access_denied(error)
        return super().translate_error(error)

    def deltalake_options(self) -> dict[str, Any]:
        token = self.options.get("token")
        options = endpoint_options("google_base_url", self.options.get("endpoint_url"))
        if not (self.options.get(CHAIN) or ACCESS_TOKEN in self.options):
            if token in (None, "google_default", "cloud"):
                return options
            if token == "anon":
                return options | {"google_skip_signature": True}
            if isinstance(token, dict) and token.get("type") == "service_account":
                return options | {"google_service_account_key": json.dumps(token)}
            if isinstance(token, str) and token.endswith(".json"):
                return options | {"google_application_credentials": token}
        raise ConfigurationError(
            f"deltalake cannot open {self.uri} with the credentials in storage_conn_id. "
            "On GCS it takes a service account's key, or each host's own identity."
        )

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        # The default class first asks a gRPC service about each bucket, and gRPC does not survive a fork.
        from gcsfs.core import GCSFileSystem
        from google.auth.exceptions import DefaultCredentialsError

        rest = {**options, "use_listings_cache": False}
        identity = {name: rest.pop(name) for name in (CHAIN, SCOPES, ACCESS_TOKEN) if name in rest}
        try:
            if identity:
                rest["token"] = _credentials(json.dumps(identity | {"token": rest.get("token")}))
            return GCSFileSystem(**rest), self.uri.partition("://")[2]
        except DefaultCredentialsError as error:
            raise ValueError(error) from None

    def _remove_folder(self, folder: str) -> None:
        if "/" in folder:  # or gcsfs would delete the bucket
            self.fs.rm_file(f"{folder}/")  # a web console's folder marker


@lru_cache(maxsize=16)  # fsspec shares a client only between calls with the same object
def _credentials(options: str) -> Any:
    """gcsfs makes none for a federated identity or an impersonated account."""
    import google.auth
    from google.auth import impersonated_credentials
    from google.oauth2.credentials import Credentials

    given = json.loads(options)
    if ACCESS_TOKEN in given:
        return Credentials(given[ACCESS_TOKEN])
    token, scopes = given["token"], given.get(SCOPES) or _DEFAULT_SCOPES
    if isinstance(token, dict):
        source, _ = google.auth.load_credentials_from_dict(token, scopes)
    elif token in (None, "google_default"):
        source, _ = google.auth.default(scopes)
    else:
        source, _ = google.auth.load_credentials_from_file(token, scopes)
    if not given.get(CHAIN):
        return source
    *delegates, account = given[CHAIN]
    return impersonated_credentials.Credentials(source, account, scopes, delegates or None)
