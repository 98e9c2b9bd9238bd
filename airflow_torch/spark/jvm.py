"""Starts a Spark driver as a child of this process, and leaves nothing of it behind."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pyspark import SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from airflow_torch.errors import AirflowTorchError
from airflow_torch.host.cgroups import machine_limits
from airflow_torch.host.process_group import guarded_process_group
from airflow_torch.spark.errors import error_messages, freeze_messages
from airflow_torch.spark.internals import forget_jvm, launch_gateway
from airflow_torch.spark.prerequisites import check_java
from airflow_torch.spark.settings import KEYTAB, SparkSettings
from airflow_torch.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_STOP_SECONDS = 10
_GRACE_SECONDS = 3  # for the driver of a killed task to give its executors back
_OUTPUT_NAME = "driver.log"

_MIB = 1 << 20
_SMALLEST_HEAP = 512 * _MIB
_LARGEST_HEAP = 31 * 1024 * _MIB  # above it, Java's pointers double in size
_HEAP_PER_CORE = 2048 * _MIB
_MEMORY_PER_CORE = 1024 * _MIB  # a share of the heap, and a Python worker


@contextmanager
def driver_session(settings: SparkSettings) -> Iterator[SparkSession]:
    """The JVM's output goes to a file, whose end is shown only if the JVM fails."""
    check_java()
    with scratch_folder() as scratch:
        conf = _full_conf(settings, scratch)
        with ExitStack() as stack:
            with _set_environment(_launch_variables(settings, conf, scratch)):
                # The JVM watches its input only once it has started, and hangs for ever if its start fails.
                group = stack.enter_context(guarded_process_group(0 if settings.is_local else _GRACE_SECONDS))
                gateway = stack.enter_context(_launch_jvm(conf, scratch, group))
                session = _start_session(gateway, scratch)
            try:
                yield session
            except BaseException as error:
                if gateway.proc.poll() is not None:
                    error.add_note(f"Spark's JVM has ended. {_output_tail(scratch)}")
                _call_in_thread(freeze_messages, error)
                raise
            finally:
                _call_in_thread(session.stop)


def _full_conf(settings: SparkSettings, scratch: Path) -> dict[str, str]:
    conf = {"spark.app.name": "airflow-torch", "spark.ui.showConsoleProgress": "false"}
    if settings.is_local:
        conf |= local_defaults(*machine_limits()) | {"spark.local.dir": str(scratch)}
        if "spark.sql.catalogImplementation" not in settings.conf:
            conf["spark.sql.warehouse.dir"] = str(scratch / "warehouse")
    if settings.master:
        conf["spark.master"] = settings.master
    if settings.keytab:
        (keytab := scratch / "connection.keytab").touch(mode=0o600)
        keytab.write_bytes(settings.keytab)
        conf[KEYTAB] = str(keytab)
    return conf | dict(settings.conf)


def _launch_variables(settings: SparkSettings, conf: Mapping[str, str], scratch: Path) -> dict[str, str]:
    # Without UsePerfData, Java writes nothing to /tmp.
    java = shlex.join(["-XX:-UsePerfData", f"-Djava.io.tmpdir={scratch}"])
    # Settings go through a file, since a command line is open to every user of the host.
    submit = shlex.join(["--properties-file", str(scratch / "spark.properties"), "--load-spark-defaults"])
    # In a short job, Java's optimising compiler takes more processor time than it wins back.
    compiler = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=128m" if settings.short_job else ""
    variables = {
        "SPARK_LAUNCHER_OPTS": f"{java} -XX:TieredStopAtLevel=1 {os.environ.get('SPARK_LAUNCHER_OPTS', '')}",
        "SPARK_SUBMIT_OPTS": f"{java} {compiler} {os.environ.get('SPARK_SUBMIT_OPTS', '')}",
        "PYSPARK_SUBMIT_ARGS": f"{submit} {os.environ.get('PYSPARK_SUBMIT_ARGS', 'pyspark-shell')}",
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        "TMPDIR": str(scratch),
    }
    if settings.is_local:
        variables |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    if "spark.pyspark.python" in conf:
        variables["PYSPARK_PYTHON"] = conf["spark.pyspark.python"]
    return variables


@contextmanager
def _launch_jvm(conf: Mapping[str, str], scratch: Path, group: int) -> Iterator[Any]:
    lines = (f"{_escape_property(key)}={_escape_property(value)}\n" for key, value in conf.items())
    (scratch / "spark.properties").write_text("".join(lines), encoding="utf-8")
    with (scratch / _OUTPUT_NAME).open("wb") as output:
        try:
            gateway = launch_gateway(
                popen_kwargs={"stdout": output, "stderr": output, "process_group": group}
            )
        except PySparkRuntimeError:
            raise AirflowTorchError(f"Spark's JVM did not start. {_output_tail(scratch)}") from None
    try:
        yield gateway
    finally:
        _stop_jvm(gateway)


def _start_session(gateway: Any, scratch: Path) -> SparkSession:
    handler = signal.getsignal(signal.SIGINT)
    try:
        context = SparkContext(gateway=gateway)
        session = SparkSession(context)
    except Exception as error:
        raise AirflowTorchError(
            f"Spark did not start: {error_messages(error)} {_output_tail(scratch)}"
        ) from None
    # pyspark's own handler calls the JVM on the socket that the signal has interrupted.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)
    log.info("Started Spark %s on %s.", session.version, context.master)
    return session


def _stop_jvm(gateway: Any) -> None:
    _call_in_thread(gateway.shutdown)  # first, or py4j logs each object that it can no longer release
    gateway.proc.stdin.close()  # the JVM exits when its input ends, as it does when we are killed
    try:
        gateway.proc.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        gateway.proc.kill()
        gateway.proc.wait()
    forget_jvm()


def _call_in_thread(function: Any, *arguments: Any) -> None:
    """Each thread has its own socket to the JVM, and a timeout may have left this thread's in mid-call."""

    def call() -> None:
        with suppress(Exception):
            function(*arguments)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(_STOP_SECONDS)


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """pyspark takes these from this process, and has no argument for them."""
    before = {name: os.environ.get(name) for name in variables}
    folder = tempfile.tempdir
    os.environ.update(variables)
    tempfile.tempdir = variables["TMPDIR"]
    try:
        yield
    finally:
        tempfile.tempdir = folder
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _escape_property(text: str) -> str:
    """For a Java properties file."""
    return "".join(f"\\u{ord(char):04x}" if char in "\\=:#!" or char <= " " else char for char in text)


def _output_tail(scratch: Path) -> str:
    with (scratch / _OUTPUT_NAME).open("rb") as output:
        output.seek(max(0, output.seek(0, os.SEEK_END) - 65_536))
        lines = output.read().decode(errors="replace").splitlines()
    return "Its last output:\n" + "\n".join([line for line in lines if not line.startswith("\t")][-15:])


def local_defaults(cores: int, memory: int) -> dict[str, str]:
    """Settings for a Spark that runs inside the task. Half of the memory stays free for Python."""
    cores = max(1, min(cores, memory // _MEMORY_PER_CORE))
    heap = max(_SMALLEST_HEAP, min(memory // 2, cores * _HEAP_PER_CORE, _LARGEST_HEAP))
    return {
        "spark.master": f"local[{cores}]",
        "spark.driver.memory": f"{heap // _MIB}m",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
