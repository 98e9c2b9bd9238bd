"""Records what an asset stands for in one DAG run. The first task to ask chooses, and the others read.

pins/<digest of the asset and the DAG run>.json
pins/<digest of the asset>/<time>-<id>.json      the claims of tasks that are about to choose

Neither an XCom nor the run's start date would do, since a clear resets both.
"""

from collections.abc import Callable, Mapping
from typing import Any

from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.claims import Claim, Claimant
from airflow_torch.workspace.layout import PINS

FORMAT_VERSION = 1


class Pin:
    def __init__(self, workspace: Location, asset: list[str], dag_run: list[str]) -> None:
        self._file = workspace / PINS / f"{digest([asset, dag_run])}.json"
        self._claims = workspace / PINS / digest(asset)

    def read_or_choose(
        self,
        choose: Callable[[], Mapping[str, Any] | None],
        me: Claimant,
        is_running: Callable[[Claimant], bool],
        check_stop: Callable[[], None],
        *,
        keeps_none: bool,
    ) -> Mapping[str, Any] | None:
        if not self._file.exists():
            claim = Claim(self._claims, me, is_running)
            try:
                claim.acquire(check_stop, "chooses the asset's model", unless=self._file.exists)
                if not self._file.exists():
                    if (result := choose()) is None and not keeps_none:
                        return None
                    self._file.write_json({"version": FORMAT_VERSION, "result": result})
            finally:
                claim.withdraw()
        return check_format_version(self._file.read_json(), FORMAT_VERSION, self._file.uri)["result"]
