"""`airflow-torch doctor`: checks this host, and gives the cure for each failure."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from airflow_torch.errors import ConfigurationError
from airflow_torch.spark.prerequisites import check_java, check_pyspark


def doctor(workspace: str | None) -> bool:
    """Print a line for each check, and tell whether all passed. A failure does not stop the rest."""
    checks: dict[str, Callable[[], str]] = {
        "java": check_java,
        "pyspark": _check_pyspark_loads,
        "torch": _check_torch,
        "workspace": lambda: _check_workspace(workspace),
    }
    passed = [_report(name, check) for name, check in checks.items()]
    return all(passed)


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        passed, finding = True, check()
    except (ConfigurationError, OSError) as error:
        passed, finding = False, str(error)
    print(f"{'ok' if passed else 'FAIL':<4}  {name:<9}  {finding}", flush=True)
    return passed


def _check_pyspark_loads() -> str:
    found = check_pyspark()
    # Removing either package deletes files of the other, while its version stays on record.
    version = found.removeprefix("pyspark ")
    _load(
        "pyspark.sql", f"pip install --force-reinstall --no-deps pyspark=={version} pyspark-client=={version}"
    )
    return found


def _check_torch() -> str:
    cure = "pip install --force-reinstall torch"
    torch = _load("torch", cure)
    if not torch.distributed.is_available():
        raise ConfigurationError(
            f"torch {torch.__version__} was built without torch.distributed. Run: {cure}"
        )
    return f"torch {torch.__version__}, GPUs: {torch.cuda.device_count() or 'none'}"


def _check_workspace(uri: str | None) -> str:
    _load("airflow.sdk", "airflow version, and mend what it reports")
    from airflow_torch.hooks.workspace import check_writable, default_workspace
    from airflow_torch.storage.location import Location

    workspace = Location.parse(uri or default_workspace())
    try:
        check_writable(workspace)
    except ConfigurationError:
        raise
    except Exception as error:  # each store's client raises types of its own
        raise ConfigurationError(
            f"Cannot write to the workspace {workspace}: {error}. "
            "Check that it can be reached and has room, or set [airflow_torch] workspace to another."
        ) from error
    return f"{workspace} is writable"


def _load(module: str, cure: str) -> ModuleType:
    try:
        return import_module(module)
    except Exception as error:  # a broken install can raise anything
        raise ConfigurationError(
            f"Cannot import {module} ({type(error).__name__}: {error}). Run: {cure}"
        ) from error
