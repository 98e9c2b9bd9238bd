"""Reads docker-compose.yml as Compose does, and runs its services as plain processes.

Each service gets a loopback address in place of its name, and /srv moves into a folder. Commands, settings,
order and health checks are the file's own. PostgreSQL's command is in its image, so we start it.
"""

import json
import os
import re
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

from tests.support.airflow_cli import CHECKOUT
from tests.support.quick_start import quick_node_environment
from tests.support.servers import eventually, server
from tests.support.stores import TOOLS, installed, postgres


def read_services(*overrides):
    files = [part for name in ("docker-compose.yml", *overrides) for part in ("--file", name)]
    program = installed(TOOLS, "compose/bin/docker-compose")[0]
    command = [program, *files, "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(command, cwd=CHECKOUT, env={}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


class NativeServices:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._services = folder, stack, read_services()
        network = f"127.{secrets.randbelow(200) + 20}.{secrets.randbelow(250)}"
        self._names = {
            name: f"{network}.{i}" for i, name in enumerate(self._services, 2) if name != "secrets"
        }
        self._running = {}

    def translate(self, text):
        names = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        text = re.sub(rf"(?<![\w+-])({names})(?![\w-])", lambda match: self._names[match[1]], text)
        return text.replace("/srv/", f"{self.folder}/srv/").replace("$$", "$")

    def start(self):
        needs = {name: service.get("depends_on", {}) for name, service in self._services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other in needs[name]:
                self._wait_for(other)
            self._mount(name)
            if name == "postgres":
                self._start_postgres()
            else:
                command = map(self.translate, self._services[name]["command"])
                process = server(command, self._log(name), env=self._environment(name), cwd=self.folder)
                self._running[name] = self._stack.enter_context(process)
        for name in self._services:
            self._wait_for(name)

    def run(self, name, *command):
        """As `docker compose exec` does."""
        where = {"env": self._environment(name), "cwd": self.folder}
        return subprocess.run(list(map(self.translate, command)), **where, capture_output=True, text=True)

    def _wait_for(self, name):
        if name == "postgres":
            return
        process, log = self._running[name], self._log(name)
        if check := self._services[name].get("healthcheck"):
            _, script = check["test"]
            eventually(
                lambda: process.poll() is not None or not self.run(name, "sh", "-c", script).returncode,
                lambda: f"{name}:\n{log.read_text()}",
                seconds=300,
                pause=2,  # a check may start a whole Airflow process, beside the service that is starting
            )
            assert process.poll() is None, log.read_text()
        else:
            assert process.wait() == 0, log.read_text()

    def _mount(self, name):
        for volume in self._services[name].get("volumes", ()):
            target = Path(self.translate(volume["target"]))
            if target.is_relative_to(self.folder) and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(volume["source"]) if volume["type"] == "bind" else target.mkdir()

    def _start_postgres(self):
        settings, address = self._environment("postgres"), self._names["postgres"]
        database = self._stack.enter_context(postgres(self.folder, address))
        user, password = settings["POSTGRES_USER"], Path(settings["POSTGRES_PASSWORD_FILE"]).read_text()
        database.sql(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
        database.sql(f"CREATE DATABASE {settings['POSTGRES_DB']} OWNER {user}")
        self._names["postgres:5432"] = f"{address}:{database.port}"

    def _environment(self, name):
        inherited = {key: os.environ[key] for key in ("PATH", "JAVA_HOME") if key in os.environ}
        inherited |= quick_node_environment()
        inherited["PYTHONPATH"] += f"{os.pathsep}{CHECKOUT}"
        own = {
            key: self.translate(value) for key, value in self._services[name].get("environment", {}).items()
        }
        return {**inherited, "HOME": str(self.folder), "AWS_EC2_METADATA_DISABLED": "true", **own}

    def _log(self, name):
        return self.folder / f"{name}.log"


@contextmanager
def native_services(folder):
    with ExitStack() as stack:
        services = NativeServices(folder, stack)
        services.start()
        yield services
