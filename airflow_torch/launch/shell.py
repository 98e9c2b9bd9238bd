"""Runs bash scripts where a cluster's commands are: on this host here, and over SSH in `hooks.ssh`."""

import os
import re
import shlex
import subprocess
from typing import NamedTuple, Protocol

from airflow_torch.launch.launcher import BackEndUnreachableError

# The script comes on stdin, so that none of it is on a command line, whatever the user's own shell is.
COMMAND = ("bash", "-lc", 'eval "$(cat)"')
TIMEOUT_SECONDS = 120
# Slurm hands a job the environment of its submit, and a worker's is full of Airflow's secrets.
_INHERITED = re.compile(r"HOME|USER|LOGNAME|LANG|LC_\w+|PATH|LD_LIBRARY_PATH|SLURM_CONF(_SERVER)?|SBATCH_\w+")


class ShellResult(NamedTuple):
    exit_code: int
    output: str  # stdout and stderr, after whatever the login scripts print


class Shell(Protocol):
    def run(self, script: str) -> ShellResult:
        """In a login shell, in the user's home. Raises BackEndUnreachableError if no answer comes."""


class LocalShell:
    def run(self, script: str) -> ShellResult:
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        # A login script may set PATH afresh.
        prelude = f'PATH="$PATH":{shlex.quote(env.get("PATH", os.defpath))}; cd\n'
        try:
            done = subprocess.run(
                COMMAND,
                input=encode(prelude + script),
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise BackEndUnreachableError(f"no answer came in {TIMEOUT_SECONDS} s") from None
        return ShellResult(done.returncode, done.stdout.decode(errors="replace"))


def encode(script: str) -> bytes:
    """In braces, so that nothing runs of a script whose sender was killed halfway."""
    return f"{{\n{script}\n}}".encode(errors="surrogateescape")
