"""The parts of a model's record of where it came from. It imports no torch."""

import math
import platform
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from airflow_torch import __version__
from airflow_torch.datasets.manifest import Manifest
from airflow_torch.masking import MASK, SecretFinder

_LIBRARIES = (
    *("torch", "numpy", "pyarrow", "safetensors", "tokenizers", "transformers", "peft", "accelerate"),
    *("lightning", "pytorch_lightning"),
)
_MOST_CHARACTERS, _MOST_ITEMS, _MOST_LEVELS = 2000, 1000, 8


def describe_dataset(name: str, uri: str, manifest: Manifest) -> dict[str, Any]:
    details = manifest.details
    return {
        "name": name or None,
        "uri": uri,
        "fingerprint": manifest.fingerprint,
        "rows": manifest.rows,
        "source": details.get("source") or [details.get("input", uri)],
        "snapshots": details.get("tables", []),
    }


def library_versions(imported: Iterable[str]) -> dict[str, str]:
    """By distribution: of these packages, and of the usual ones that this process has loaded."""
    versions, unknown = {"python": platform.python_version(), "airflow-torch": __version__}, []
    for package in dict.fromkeys([*filter(sys.modules.__contains__, _LIBRARIES), *imported]):
        try:
            if package != "airflow_torch":
                versions[package.replace("_", "-")] = metadata.version(package)
        except metadata.PackageNotFoundError:
            unknown.append(package)
    providers = metadata.packages_distributions() if unknown else {}  # it reads every installed package
    for name in (name for package in unknown for name in providers.get(package, ())):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def as_plain_data(value: Any, secrets: SecretFinder, name: str = "", level: int = 0) -> Any:
    """JSON data of a bounded size, without secrets. Of an object that could hold one, only its class."""
    if isinstance(value, str):
        return MASK if secrets.is_named_secret(name, value) else secrets.mask(value)[:_MOST_CHARACTERS]
    if value is None or isinstance(value, int | float):
        return value if value is None or math.isfinite(value) else None
    if level < _MOST_LEVELS and isinstance(value, Mapping):
        if any(isinstance(item, str) and secrets.is_named_secret(name, item) for item in value.values()):
            return MASK
        items = list(value.items())[:_MOST_ITEMS]
        return {secrets.mask(str(k)): as_plain_data(v, secrets, str(k), level + 1) for k, v in items}
    if level < _MOST_LEVELS and isinstance(value, list | tuple):
        # On a command line, a value's name is the option before it.
        names = [
            name,
            *(one if isinstance(one, str) and one[:1] == "-" and "=" not in one else name for one in value),
        ]
        pairs = zip(value[:_MOST_ITEMS], names, strict=False)
        return [as_plain_data(item, secrets, before, level + 1) for item, before in pairs]
    if type(value).__module__.partition(".")[0] in ("datetime", "pathlib", "decimal"):
        return as_plain_data(str(value), secrets, name)
    if type(value).__name__.endswith("Namespace"):
        return as_plain_data(vars(value), secrets, name, level)
    return f"<{type(value).__name__}>"
