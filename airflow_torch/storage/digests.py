"""A stable hash of JSON data."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    """32 hex digits that are the same in every process. `value` is JSON data; the order of keys counts."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]
