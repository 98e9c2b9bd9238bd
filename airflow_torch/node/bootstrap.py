"""Unpacks this package on a node that has none of it, and runs the `main` of one of its modules.

python -c "<this file>" PACKAGE MODULE ARGUMENTS...

PACKAGE is a zip file, or "-" for one on stdin in base64. An older Python must get as far as saying so.
"""

import base64
import fcntl
import importlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NoReturn

# Starts a line of a job's output that says why the job cannot run there, so that no retry is spent on it.
REFUSAL = "airflow-torch cannot run:"
# In the zip file: small libraries, for a Python that lacks them.
LIBRARIES = "libraries"


def refuse(why: str) -> NoReturn:
    sys.exit(" ".join([REFUSAL, *why.split()]))


def main() -> None:
    package, module, *arguments = sys.argv[1:]
    sys.path = [folder for folder in sys.path if folder]  # nothing from the working directory
    # An agent needs no torch itself, but fsspec, which comes with it.
    if sys.version_info < (3, 11) or not importlib.util.find_spec("fsspec"):
        refuse(f"it needs Python 3.11 or newer with torch and fsspec, and {sys.executable} is not one.")
    draft = Path(tempfile.mkdtemp(prefix="tmp-"))
    # Locked and named as a scratch folder is, so that another job removes it if this one is killed.
    fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_EX)
    folder = draft.rename(draft.with_name(f"airflow-torch-{draft.name}"))
    try:
        source = io.BytesIO(base64.b64decode(sys.stdin.buffer.read())) if package == "-" else package
        zipfile.ZipFile(source).extractall(folder)
        sys.path.insert(0, str(folder))
        _add_missing_libraries(folder / LIBRARIES)
        importlib.import_module(module).main(*arguments)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _add_missing_libraries(folder: Path) -> None:
    missing = folder.with_name("missing")
    missing.mkdir()
    for library in folder.iterdir():
        if importlib.util.find_spec(library.stem) is None:
            library.rename(missing / library.name)
    sys.path.append(str(missing))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(missing)]))
    try:
        importlib.import_module("psutil")
    except ImportError:  # it came from a worker with another kind of processor
        refuse(f"for {sys.executable} on {os.uname().nodename}, run: pip install psutil")


if __name__ == "__main__":
    main()
