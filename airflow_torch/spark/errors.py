"""Turns Spark's stack traces into this package's errors."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import Column
from pyspark.sql import functions as F

from airflow_torch import errors
from airflow_torch.spark.internals import java_stack_trace

SPARK_ERRORS = (PySparkException, Py4JJavaError)

_CARRIED = re.compile(r"airflow-torch-error:([A-Za-z0-9+/=]+):")
_LONGEST_MESSAGE = 20_000
_BAD_DATA = re.compile(
    r"MALFORMED_|CANNOT_READ_FILE_FOOTER|CANNOT_MERGE_|FAILED_READ_FILE|INVALID_JSON|CAST_INVALID_INPUT"
)
_OTHER_PYTHON = re.compile(r"different version:? \(?(\d+\.\d+)\)? than that in driver:? (\d+\.\d+)")
_BAD_ROW_ADVICE = (
    "Repair the row, or say how to read it in options: sep, quote, escape, nullValue, or multiLine "
    "where a value or a JSON record spans lines."
)
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|File too large")
_NO_ROOM_ADVICE = (
    "Spark has no room for its temporary files. Free some space, or set spark.local.dir to a larger disk, "
    "and run the task again."
)
_JAVA_CLASS = re.compile(r"^(?:Caused by)?:? ?(?:(?:[a-z]\w*\.)+\w+(?:Exception|Error): )?")


@contextmanager
def forward_errors_to_driver() -> Iterator[None]:
    """Use it inside a task. Only an error's text reaches the driver, so the type goes into the text."""
    try:
        yield
    except errors.AirflowTorchError as error:
        data = errors.serialize_error(error)
        data["message"] = data["message"][:_LONGEST_MESSAGE]
        content = base64.b64encode(json.dumps(data).encode()).decode()
        raise RuntimeError(f"airflow-torch-error:{content}:") from None


def data_error(message: Column) -> Column:
    """An expression that fails its query. On the driver, it becomes a DataError with this message."""
    data = F.create_map(F.lit("kind"), F.lit("DataError"), F.lit("message"), message)
    content = F.base64(F.to_json(data).cast("binary"))
    return F.raise_error(F.format_string("airflow-torch-error:%s:", F.translate(content, "\r\n", "")))


@contextmanager
def translate_spark_errors(action: str) -> Iterator[None]:
    """Use it on the driver. `action` completes "Spark could not ..."."""
    try:
        yield
    except SPARK_ERRORS as error:
        raise _translate(error, action) from None


def error_messages(error: BaseException) -> str:
    """The messages of an error and of its causes, without Java's stack frames or Spark's plans."""
    found: list[str] = []
    for part in re.split(r"\n(?=Caused by: )", _full_text(error)):
        text = re.split(r"\n\tat |;\n|\n\nJVM stacktrace", part)[0]
        text = re.sub(r"\AAn error occurred while calling .*\n", "", text)
        text = re.sub(r"Job aborted due to stage failure: .*?executor \w+\): ", "", text)
        text = re.sub(r" ?SQLSTATE: \w+", "", _JAVA_CLASS.sub("", _JAVA_CLASS.sub("", text))).strip()
        if text and not any(text in earlier for earlier in found):
            found.append(text[:4000])
    return "\n".join(found[:5])


def freeze_messages(error: BaseException | None) -> None:
    """Spark's errors ask the JVM for their text whenever they are shown, which may be after it has gone."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, SPARK_ERRORS):
            kind = type(error)
            members = {"__module__": kind.__module__, "__str__": lambda _, text=str(error): text}
            error.__class__ = type(kind.__name__, (kind,), members)
        error = error.__cause__ or error.__context__


def _translate(error: BaseException, action: str) -> errors.AirflowTorchError:
    if carried := _CARRIED.search(str(error)):
        return errors.deserialize_error(json.loads(base64.b64decode(carried[1])))
    text = error_messages(error)
    message = f"Spark could not {action}: {text}"
    if versions := _OTHER_PYTHON.search(text):
        return errors.ConfigurationError(
            f"A Spark node runs Python {versions[1]}, and this task runs {versions[2]}. They must match: "
            f"install Python {versions[2]} on the nodes, and name it in spark.pyspark.python."
        )
    if _NO_ROOM.search(text):
        return errors.AirflowTorchError(f"{message}\n{_NO_ROOM_ADVICE}")
    if "MALFORMED_" in text:
        return errors.DataError(f"{message}\n{_BAD_ROW_ADVICE}")
    if _BAD_DATA.search(text):
        return errors.DataError(message)
    # A path or a table may yet appear, so a retry is worth its while.
    if re.search(r"PATH_NOT_FOUND|TABLE_OR_VIEW_NOT_FOUND|UNABLE_TO_INFER_SCHEMA", text):
        return errors.DataError(message)
    if isinstance(error, AnalysisException) or "DATA_SOURCE_NOT_FOUND" in text:
        return errors.ConfigurationError(message)
    return errors.AirflowTorchError(message)


def _full_text(error: BaseException) -> str:
    trace = java_stack_trace(error)
    causes = trace[trace.index("\nCaused by: ") :] if "\nCaused by: " in trace else ""
    return str(error) + causes
