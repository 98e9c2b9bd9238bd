"""Serves the example DAGs from an Airflow of its own, on loopback, until it is interrupted."""

import json
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from scripts.airflow_home import AirflowHome

USER = "admin"
_HOST = "127.0.0.1"
_START_SECONDS = 300
_STOP_SECONDS = 15


def password(home: AirflowHome, user: str = USER) -> str:
    """Made on first use, in a file that only its owner can read."""
    file = home.folder / "simple_auth_manager_passwords.json.generated"
    file.touch(mode=0o600)
    passwords = {user: secrets.token_urlsafe(12), **json.loads(file.read_text() or "{}")}
    file.write_text(json.dumps(passwords))
    return passwords[user]


@contextmanager
def serve(home: AirflowHome, port: int, prefix: str = "") -> Iterator[tuple[str, list[subprocess.Popen]]]:
    """Gives the address and the processes. `airflow standalone` would open its log servers to all hosts."""
    url = f"http://{_HOST}:{port}{prefix}"
    settings = {
        "AIRFLOW__API__BASE_URL": f"{url}/",
        "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(64),
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "120",
    }
    home = replace(home, env={**settings, **home.env})
    password(home)
    commands = [
        ["api-server", "--host", _HOST, "--port", str(port)],
        ["scheduler", "--skip-serve-logs"],
        ["dag-processor"],
    ]
    with ExitStack() as stack:
        processes: list[subprocess.Popen] = []
        stack.callback(_stop, processes)
        for command in commands:
            log = stack.enter_context((home.folder / f"{command[0]}.log").open("w"))
            processes.append(home.start(*command, output=log))
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(url):
            _check_alive(home, processes)
            if time.monotonic() > deadline:
                raise SystemExit(
                    f"Airflow did not start in {_START_SECONDS} s. Its logs are in {home.folder}"
                )
            time.sleep(0.5)
        yield url, processes


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/api/v2/monitor/health", trust_env=False).is_success
    return False


def _check_alive(home: AirflowHome, processes: list[subprocess.Popen]) -> None:
    for process in processes:
        if process.poll() is not None:
            raise SystemExit(
                f"Airflow's {process.args[3]} has ended. See {home.folder / process.args[3]}.log"
            )


def _stop(processes: list[subprocess.Popen]) -> None:
    descendants = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            descendants += [
                psutil.Process(process.pid),
                *psutil.Process(process.pid).children(recursive=True),
            ]
        process.terminate()
    for survivor in psutil.wait_procs(descendants, _STOP_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()


def main(folder: Path, port: int) -> None:
    with socket.socket() as probe:
        if probe.connect_ex((_HOST, port)) == 0:
            raise SystemExit(f"Port {port} is taken. Choose another, as in: make ui UI_PORT={port + 1}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home = AirflowHome(folder, Path(__file__).parents[1] / "dags")
    home.migrate_once()
    print("Starting Airflow", flush=True)
    with suppress(KeyboardInterrupt), serve(home, port) as (url, processes):
        print(f"\n  Address   {url}\n  User      {USER}\n  Password  {password(home)}\n")
        print("Trigger the DAG 'flights', and open a task's Torch tab. Ctrl-C stops Airflow.", flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
                _check_alive(home, processes)
        print(f"\nStopping Airflow, which can take {_STOP_SECONDS} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]))
