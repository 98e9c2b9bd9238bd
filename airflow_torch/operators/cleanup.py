"""CleanupOperator: gives back the room that old datasets and training runs take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.settings.arguments import is_unset

if TYPE_CHECKING:
    from airflow.sdk import Context


class CleanupOperator(WorkspaceOperator):
    """Removes abandoned attempts from a workspace, and finished work that is past its retention.

    It never touches what a live run uses, a published model, or a file that this package did not write.
    The result holds `version`, `dry_run`, `folders`, `files`, `bytes`, `removed` and `kept`.

    A published run may still lose its checkpoints. A bucket with versioning frees the room only when old
    versions expire.

    :param keep_last: keep the last N datasets or training runs that each task of each DAG returned, and
        what each task read when it last succeeded
    :param keep_days: keep what was made, reused or read in that many days. With `keep_last` too, either is
        enough. With neither, all finished work stays
    :param keep_failed_days: keep a training run that never succeeded, and what a failed task read, for
        that many days, so that a clear can resume
    :param grace_hours: keep anything at all that was used in that many hours
    :param dag_ids: remove only what these DAGs, and no others, have used; by default, any DAG's work.
        An empty value, or a template that renders as None, is refused
    :param dry_run: list what would be removed, and remove nothing
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("keep_last", "keep_days", "keep_failed_days", "grace_hours", "dag_ids", "dry_run"),
    )
    ui_color = "#e6e6e6"

    def __init__(
        self,
        *,
        keep_last: int | str | None = None,
        keep_days: float | str | None = None,
        keep_failed_days: float | str = 7,
        grace_hours: float | str = 24,
        dag_ids: str | Sequence[str] | None = None,
        dry_run: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_last = keep_last
        self.keep_days = keep_days
        self.keep_failed_days = keep_failed_days
        self.grace_hours = grace_hours
        self.dag_ids = dag_ids
        self._is_for_all_dags = dag_ids is None  # before rendering, which can give None too
        # A template field must have its argument's name. Airflow does not call the method that this hides.
        self.dry_run: Any = dry_run

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.cleanup.cleaner import Cleaner
        from airflow_torch.cleanup.retention import CleanupConfig

        config = CleanupConfig.from_operator(self, dag_ids=self._check_dag_ids())
        count_runs = getattr(context.get("ti"), "get_dr_count", None)  # None outside Airflow

        @cache
        def is_running(dag_id: str, run_id: str) -> bool:
            return bool(count_runs and count_runs(dag_id, run_ids=[run_id], states=["queued", "running"]))

        cleaner = Cleaner(self._workspace(), dry_run=config.dry_run, check_stop=self._check_stop)
        result = cleaner.run(config, is_running)
        verb, size = "Would remove" if config.dry_run else "Removed", f"{result['bytes']:,}"
        self.log.info("%s %s bytes in %d folders. Kept: %s.", verb, size, result["folders"], result["kept"])
        if waiting := result["kept"]["grace"]:
            self.log.info("%d folders stay only because of grace_hours=%g.", waiting, config.grace_hours)
        return result

    def _check_dag_ids(self) -> frozenset[str] | None:
        if self._is_for_all_dags and self.dag_ids is None:
            return None
        names = [self.dag_ids] if isinstance(self.dag_ids, str) else self.dag_ids
        if not isinstance(names, list | tuple | set) or not names or not all(map(_is_dag_id, names)):
            raise ConfigurationError(
                f"dag_ids must be a DAG's id or a list of them, not {self.dag_ids!r}. Leave it out for all."
            )
        return frozenset(name.strip() for name in names)

    def _stop_error(self) -> AirflowTorchError:
        return AirflowTorchError("The cleanup was stopped. The next one finishes what it began.")


def _is_dag_id(name: Any) -> bool:
    return isinstance(name, str) and not is_unset(name) and bool(re.fullmatch(r"[\w.-]+", name.strip()))
