"""Runs the checks of `gpu_checks.py` under torchrun, on the GPUs of this host that no task holds."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.gpu.lease import lease_gpus
from airflow_torch.settings import environment

REPORT_NAME = "passed.txt"
_MIN_MEMORY = 2 << 30
_TIMEOUT_SECONDS = 180


def train_on_free_gpus() -> str:
    free = [gpu for gpu in list_gpus() if gpu.healthy and not gpu.holders and gpu.free_memory >= _MIN_MEMORY]
    if not free:
        return "not tried, since no GPU is free"
    count = 1 if any(gpu.is_mig for gpu in free) else len(free)  # NCCL cannot join MIG's parts
    waits: list[str] = []  # a task may have been quicker
    with lease_gpus(
        count,
        _MIN_MEMORY,
        holder="airflow-torch doctor",
        should_stop=lambda: bool(waits),
        on_wait=waits.append,
    ) as lease:
        return f"on {count} GPU{'s' * (count > 1)}:\n{run_checks(count, lease.environment)}"


def run_checks(ranks: int, variables: Mapping[str, str]) -> str:
    """Returns a line for each check."""
    inherited = {name: value for name, value in os.environ.items() if name != environment.SETTINGS}
    with tempfile.TemporaryDirectory(prefix="airflow-torch-doctor-") as folder:
        log, report = Path(folder, "log"), Path(folder, REPORT_NAME)
        report.touch()
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", f"{__package__}.gpu_checks", folder]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env={**inherited, **variables}, stdout=output, stderr=output) as run,
        ):
            try:
                failure = "failed" if run.wait(_TIMEOUT_SECONDS) else None
            except subprocess.TimeoutExpired:
                failure = f"had not ended after {_TIMEOUT_SECONDS} s"
            finally:
                run.terminate()  # which torchrun passes on to the ranks
        if failure:
            raise ConfigurationError(
                f"{report.read_text()}The next check {failure}. If NCCL is the cause, run this again with "
                f"NCCL_DEBUG=INFO. The output ends:\n{log.read_text(errors='replace')[-4000:]}"
            )
        return report.read_text().strip()
