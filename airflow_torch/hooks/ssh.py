"""Runs bash scripts on a login node, through Airflow's SSH provider."""

import logging
import re
import shlex
import threading
from contextlib import suppress
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import AirflowNotFoundException
from airflow_torch.hooks.internals import get_connection
from airflow_torch.launch.launcher import BackEndUnreachableError
from airflow_torch.launch.shell import COMMAND, TIMEOUT_SECONDS, ShellResult, encode

_CONNECT_SECONDS = 20
# paramiko has no error types for these.
_BROKEN_OFF = re.compile("timeout|transport shut down")
_NO_KEY = re.compile("No authentication methods|private key|encountered .* key, expected", re.IGNORECASE)


class SshShell:
    """It connects for each script: they are far apart, and login nodes limit their sessions."""

    def __init__(self, conn_id: str) -> None:
        try:
            from airflow.providers.ssh.hooks.ssh import SSHHook
        except ImportError:
            raise ConfigurationError(
                "An SSH connection needs Airflow's SSH provider. Install airflow-torch[slurm]."
            ) from None
        self._conn_id = conn_id
        try:
            extra = get_connection(conn_id).extra_dejson
            # Secrets go this way, so the host's key is checked unless the connection itself says not to.
            is_unchecked = str(extra.get("no_host_key_check")).lower() == "true"
            self._hook = SSHHook(conn_id, conn_retry_attempts=1, no_host_key_check=is_unchecked)
        except AirflowNotFoundException:
            raise ConfigurationError(f"There is no connection {conn_id!r}. Add one of type ssh.") from None
        except ValueError as error:
            raise ConfigurationError(f"The SSH connection {conn_id!r} is wrong: {error}") from None
        self._hook.conn_timeout = self._hook.conn_timeout or _CONNECT_SECONDS
        self._lock = threading.Lock()  # the hook has one client
        logging.getLogger("paramiko").setLevel(
            logging.CRITICAL
        )  # or each question would be in the task's log

    def run(self, script: str) -> ShellResult:
        from paramiko import AuthenticationException, BadHostKeyException, SSHException

        where = f"{self._hook.remote_host} (connection {self._conn_id!r})"
        try:
            with self._lock, self._connect() as client:
                stdin, stdout, _ = client.exec_command(shlex.join(COMMAND), timeout=TIMEOUT_SECONDS)
                stdout.channel.set_combine_stderr(True)
                stdin.write(encode(script))
                stdin.close()
                output = stdout.read().decode(errors="replace")
                return ShellResult(stdout.channel.recv_exit_status(), output)
        except (SSHException, OSError, EOFError) as error:
            if isinstance(error, BadHostKeyException) or "not found in known_hosts" in str(error):
                raise ConfigurationError(
                    f"The host key of {where} is not the known one, so nothing is sent there. Put its public "
                    f"key in the connection's extra host_key, or in ~/.ssh/known_hosts. {error}"
                ) from None
            is_refused = isinstance(error, AuthenticationException) and not _BROKEN_OFF.search(str(error))
            if is_refused or isinstance(error, FileNotFoundError) or _NO_KEY.search(str(error)):
                raise ConfigurationError(
                    f"Cannot log in to {where}: {error} Check its user, and its key or password."
                ) from None
            raise BackEndUnreachableError(f"{where} does not answer: {error or repr(error)}") from None

    def _connect(self) -> Any:
        with suppress(AttributeError):  # a ProxyCommand is cached, and has ended with the last connection
            del self._hook.host_proxy
        return self._hook.get_conn()
