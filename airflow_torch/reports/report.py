"""What every report holds: the try, how it ended, and why."""

import json
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from airflow_torch.errors import AirflowTorchError

FORMAT_VERSION = 1
_LONGEST_TEXT = 8000
_MOST_ITEMS = 256


class TaskReport:
    """The task fills it in while another thread stores it. One with no `kind` is never stored."""

    kind: ClassVar[str | None] = None

    def __init__(self, try_number: int = 0) -> None:
        self._lock = threading.RLock()
        self.is_shown = True  # whether this Airflow has a tab for it
        self.is_deferred = False  # newer ones are then in an XCom, until the task has woken and reports again
        self._try_number = try_number
        self._state = "running"
        self._failures: list[dict[str, Any]] = []
        self._result: Mapping[str, Any] = {}

    def carry_on(self, earlier: Mapping[str, Any]) -> None:
        """From the document that the last try stored."""
        self._failures = earlier["failures"] if earlier["state"] != "success" else []

    def succeed(self, result: Mapping[str, Any]) -> None:
        self._state, self._result = "success", result

    def fail(self, error: BaseException, mask: Callable[[str], str] = str) -> None:
        """`mask` sees the whole text: a secret is no longer found once it has been cut."""
        summary, _, details = mask(str(error)).partition("\n")
        if not isinstance(error, AirflowTorchError):  # ours say it all in their message
            details = mask("".join(traceback.format_exception(error)))
        self._note_failure(type(error).__name__, summary, details)
        self._state = "failed"

    def document(self, most_bytes: int) -> dict[str, Any]:
        with self._lock:
            head: dict[str, Any] = {"version": FORMAT_VERSION, "kind": self.kind, "state": self._state}
            head |= {"try": self._try_number, "time": round(time.time(), 1)}
            head |= {"is_deferred": True} if self.is_deferred else {}
            return head | self._body(most_bytes - len(json.dumps(head)))

    def _body(self, room: int) -> dict[str, Any]:
        raise NotImplementedError

    def _note_failure(self, kind: str, summary: str, details: str) -> None:
        """The first is kept, since later ones are often its consequences; and so is the latest."""
        failure = {"try": self._try_number, "type": kind, "summary": summary, "details": details.strip()}
        with self._lock:
            self._failures = [*self._failures[:1], failure]


def shrunk(document: dict[str, Any], room: int) -> dict[str, Any]:
    """With its texts and lists cut ever shorter, until its JSON fits into `room` bytes."""
    characters, items = _LONGEST_TEXT, _MOST_ITEMS
    while len(json.dumps(cut := _cut(document, characters, items))) > room and items:
        characters, items = characters * 2 // 3, items * 2 // 3
    return cut


def _cut(value: Any, characters: int, items: int) -> Any:
    if isinstance(value, str) and len(value) > characters:
        # Both ends of a traceback matter.
        return f"{value[: characters // 2]} … {value[len(value) - characters // 2 :]}"
    if isinstance(value, list | tuple):
        return [_cut(item, characters, items) for item in value[:items]]
    if isinstance(value, dict):
        return {key: _cut(item, characters, items) for key, item in value.items()}
    return value
