"""Files that belong to fitted features, such as a tokenizer. In the manifest, all would parse them."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import checksum
from airflow_torch.storage.location import Location

ATTACHMENT_NAME = re.compile(r"feature-[0-9a-f]{16}\.zip")
ATTACHMENT_KEY = "attachment"  # in a feature's state: the name of its file


class Attachment:
    """Named by its checksum. It is read from `folder` when it is first needed."""

    def __init__(self, name: str, content: bytes | None = None, folder: Location | None = None) -> None:
        self.name = name
        self._content = content
        self._folder = folder

    @classmethod
    def of(cls, content: bytes) -> "Attachment":
        return cls(_name_of(content), content)

    def read(self) -> bytes:
        if self._content is None:
            try:
                if self._folder is None or not ATTACHMENT_NAME.fullmatch(self.name):
                    raise FileNotFoundError(self.name)
                content = (self._folder / self.name).read_bytes()
            except FileNotFoundError:
                raise self._damaged("is missing") from None
            if _name_of(content) != self.name:
                raise self._damaged("does not match its checksum")
            self._content = content
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        """Users pickle features with their models, which outlive the dataset and must hold no credentials."""
        return Attachment, (self.name, self.read())

    def _damaged(self, how: str) -> DamagedDataError:
        file = self._folder / self.name if self._folder else self.name
        return DamagedDataError(f"{file}, a part of the fitted features, {how}. Prepare the dataset again.")


class FeatureStates(dict[str, Any]):
    """The fitted state of each feature, as JSON data. `attachments` has the files that these name."""

    attachments: dict[str, Attachment]

    @classmethod
    def of(cls, states: Mapping[str, Any], source: Location | Mapping[str, bytes]) -> "FeatureStates":
        """`source` is the folder of the files, or their contents by name."""
        made = cls(states)
        names = (state.get(ATTACHMENT_KEY) for state in states.values() if isinstance(state, Mapping))
        made.attachments = {
            name: Attachment(name, folder=source)
            if isinstance(source, Location)
            else Attachment(name, source.get(name))
            for name in names
            if name
        }
        return made


def attachments_of(states: Mapping[str, Any]) -> dict[str, Attachment]:
    return states.attachments if isinstance(states, FeatureStates) else {}


def _name_of(content: bytes) -> str:
    return f"feature-{checksum(content)}.zip"
