"""Lets pyiceberg read through our own stores, so that one set of credentials opens everything."""

from typing import Any, NoReturn

from pyiceberg.io import FileIO, InputFile

from airflow_torch.storage.location import Location


class LocationIO(FileIO):
    LOCATE = "airflow-torch.locate"  # the property that holds a function from a URI to its Location

    def __init__(self, properties: dict[str, Any]) -> None:
        super().__init__(properties)

    def new_input(self, location: str) -> InputFile:
        return _Input(self.properties[self.LOCATE](location))

    def new_output(self, location: Any) -> NoReturn:
        raise PermissionError("A source is only read.")

    delete = new_output


class _Input(InputFile):
    def __init__(self, file: Location) -> None:
        super().__init__(file.uri)
        self._file = file

    def __len__(self) -> int:
        return self._file.size()

    def exists(self) -> bool:
        return self._file.exists()

    def open(self, seekable: bool = True) -> Any:
        return self._file.open()
