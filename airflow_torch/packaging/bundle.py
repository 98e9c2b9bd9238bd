"""Packs this package and the user's `code` folder as zip files, for hosts that have neither."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import airflow_torch
from airflow_torch.errors import ConfigurationError
from airflow_torch.packaging.code_folder import IGNORE_NAME, code_files
from airflow_torch.storage.hashing import checksum

# A bundle travels inside a Spark task, and Spark Connect takes messages of up to 128 MiB.
MOST_BYTES = 64 << 20
MOST_FILES = 20_000
# The folders that may import Airflow, which the nodes lack. A test holds this to the import contract.
NEEDS_AIRFLOW = {"operators", "sensors", "hooks", "cli", "ui", "decorators", "triggers"}
# Left out where room is short: a Secret holds 1 MiB.
_ONLY_IN_THE_TASK = {"cleanup", "launch", "reports", "spark"}
# What an agent and a function need beyond torch's own dependencies. They are small enough to send along.
_SMALL_LIBRARIES = ("cloudpickle", "psutil", "pynvml")


@cache
def pack_package() -> bytes:
    return _pack(_package_files())


def pack_package_and_libraries(folder: str) -> bytes:
    """For a node that may have nothing but torch. The libraries lie in `folder`."""
    files = [(file, name) for file, name in _package_files() if name.parts[1] not in _ONLY_IN_THE_TASK]
    for origin in (Path(spec.origin) for spec in map(find_spec, _SMALL_LIBRARIES) if spec and spec.origin):
        root = origin.parent if origin.stem == "__init__" else origin
        inside = [file for file in [root, *root.glob("*")] if file.suffix in (".py", ".so")]
        files += [(file, folder / file.relative_to(root.parent)) for file in sorted(inside)]
    return _pack(files)


def _package_files() -> list[tuple[Path, Path]]:
    package = Path(airflow_torch.__file__).parent
    files = (f for f in sorted(package.rglob("*.py")) if f.relative_to(package).parts[0] not in NEEDS_AIRFLOW)
    return [(file, file.relative_to(package.parent)) for file in files]


def pack_code(folder: Path) -> bytes:
    """The folder under its own name."""
    return _pack((file, file.relative_to(folder.parent)) for file in list_code_within_limits(folder))


def pack_modules(folder: Path) -> bytes:
    """The folder's Python files, to be imported from the zip file with or without the folder's name."""
    files = [file for file in list_code_within_limits(folder) if file.suffix == ".py"]
    names = {file.relative_to(root): file for root in (folder.parent, folder) for file in files}
    return _pack((file, name) for name, file in names.items())


def pack_files(paths: list[Path], base: Path) -> bytes:
    """Files and folders, by their names below `base`."""
    return _pack((path, path.relative_to(base)) for path in paths)


def add_files(bundle: bytes, files: Mapping[str, bytes]) -> bytes:
    """With more files, by name."""
    stream = io.BytesIO(bundle)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def unpack(bundle: bytes, target: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        for member in archive.infolist():
            Path(archive.extract(member, target)).chmod(member.external_attr >> 16 & 0o777 | 0o600)


def unpack_once(bundle: bytes, parent: Path) -> Path:
    """A folder named by the content, which the processes of a host may share."""
    target = parent / f"airflow-torch-code-{checksum(bundle)}"
    if not target.exists():
        draft = Path(tempfile.mkdtemp(dir=parent))
        unpack(bundle, draft)
        with suppress(OSError):  # another process was faster
            draft.rename(target)
        shutil.rmtree(draft, ignore_errors=True)
    return target


def list_code_within_limits(folder: Path) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    for file in code_files(folder):
        sizes[file] = file.stat().st_size
        total += sizes[file]
        if total > MOST_BYTES or len(sizes) > MOST_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise ConfigurationError(
                f"The code folder {folder} holds over {MOST_BYTES >> 20} MiB or {MOST_FILES:,} files, among "
                f"them {largest.relative_to(folder)} of {sizes[largest]:,} bytes. List what the nodes do not "
                f"need in {folder / IGNORE_NAME}, and keep data in the workspace."
            )
    return list(sizes)


def _pack(files: Iterable[tuple[Path, Path]]) -> bytes:
    """The same bytes for the same content: no time is stored."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        listed = list(files)
        # Python finds a package without __init__.py in a zip file only by its folder's entry.
        folders = {name for path, name in listed if path.is_dir()}
        for folder in sorted(folders.union(*(name.parents[:-1] for _, name in listed))):
            archive.mkdir(str(folder), 0o755)
        for file, name in listed:
            if file.is_file():
                member = zipfile.ZipInfo(str(name))
                member.external_attr = file.stat().st_mode << 16
                archive.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return stream.getvalue()
