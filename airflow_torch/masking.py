"""Goes through plain data that is nested in lists and dicts."""

from collections.abc import Callable
from typing import Any

_Change = Callable[[Any, str], Any]


def rebuilt(value: Any, change: _Change, name: str = "", *, reshape: _Change | None = None) -> Any:
    """`change` gets each item of the nested lists and dicts, and `reshape` each dict, with the keys to it."""
    if type(value) is dict:
        items = (reshape(value, name) if reshape else value).items()
        return {key: rebuilt(item, change, f"{name}.{key}", reshape=reshape) for key, item in items}
    if type(value) in (list, tuple):
        return type(value)(rebuilt(item, change, name, reshape=reshape) for item in value)
    return change(value, name)


def with_masked_keys(value: dict[Any, Any], mask: Callable[[str], str]) -> dict[Any, Any]:
    """Keys that come to look alike are numbered, so that no entry is lost."""
    masked: dict[Any, Any] = {}
    for key, item in value.items():
        name = mask(key) if isinstance(key, str) else key
        while name != key and (name in masked or name in value):
            name = f"{name} ({len(masked) + 1})"
        masked[name] = item
    return masked
