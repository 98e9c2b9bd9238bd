"""An AWS role that each process assumes for itself, and again before its keys expire. It needs no Airflow."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from airflow_torch.storage.retries import ExpiredCredentialsError, StoreRefusedError, is_transient

# Among S3's options, the arguments of STS's AssumeRole, and the address of STS. Not s3fs's.
ROLE, STS_ENDPOINT = "role", "sts_endpoint_url"

_IDENTITY = ("key", "secret", "token", "profile", ROLE, STS_ENDPOINT)


def with_role_session(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for s3fs, where a session takes the place of the identity that assumes the role."""
    rest = {name: value for name, value in options.items() if name not in _IDENTITY}
    return rest | {"session": _session(os.getpid(), json.dumps(dict(options), sort_keys=True))}


@lru_cache(maxsize=16)
def _session(pid: int, options: str) -> Any:
    """Threads share one. A forked process needs its own."""
    from aiobotocore.credentials import AioCredentialResolver
    from aiobotocore.session import AioSession

    given = json.loads(options)
    session = AioSession(profile=given.get("profile"))
    session.register_component("credential_provider", AioCredentialResolver([_AssumeRoleProvider(given)]))
    return session


class _AssumeRoleProvider:
    """A provider of credentials, as botocore takes one."""

    METHOD = "assume-role"

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    async def load(self) -> Any:
        from aiobotocore.credentials import AioRefreshableCredentials

        keys = await self._assume()
        lifetime = (datetime.fromisoformat(keys["expiry_time"]) - datetime.now(UTC)).total_seconds()
        # By default, keys that last 15 minutes would be renewed for every request.
        return AioRefreshableCredentials.create_from_metadata(
            keys, self._assume, self.METHOD, advisory_timeout=lifetime / 2, mandatory_timeout=lifetime / 4
        )

    async def _assume(self) -> dict[str, str]:
        from aiobotocore.config import AioConfig
        from aiobotocore.session import AioSession
        from botocore.exceptions import ClientError

        options, role = self._options, self._options[ROLE]
        client, config = options.get("client_kwargs", {}), options.get("config_kwargs", {})
        session = AioSession(profile=options.get("profile"))
        try:
            async with session.create_client(
                "sts",
                aws_access_key_id=options.get("key"),
                aws_secret_access_key=options.get("secret"),
                aws_session_token=options.get("token"),
                endpoint_url=options.get(STS_ENDPOINT),
                region_name=client.get("region_name") or session.get_config_variable("region") or "us-east-1",
                verify=client.get("verify"),
                config=AioConfig(proxies=config.get("proxies"), retries=config.get("retries")),
            ) as sts:
                keys = (await sts.assume_role(**role))["Credentials"]
        except ClientError as error:
            code = error.response["Error"].get("Code")
            if is_transient(error) or code == "Throttling":
                raise ConnectionError(str(error)) from None
            raise (ExpiredCredentialsError if code == "ExpiredToken" else StoreRefusedError)(
                f"Cannot assume the role {role['RoleArn']}: {str(error).rstrip('.')}. Check the keys, "
                "role_arn and assume_role_kwargs in storage_conn_id, and whom the role trusts."
            ) from None
        return {
            "access_key": keys["AccessKeyId"],
            "secret_key": keys["SecretAccessKey"],
            "token": keys["SessionToken"],
            "expiry_time": keys["Expiration"].isoformat(),
        }
