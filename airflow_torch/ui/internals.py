"""Everything that the plugin's route uses of Airflow's API server: its check of rights, and its tables.

Its functions give queries. Only that server imports it.
tests/ui/test_compare.py fails when one of these names moves.
"""

from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_asset, requires_access_dag
from airflow.models.asset import AssetEvent, AssetModel
from airflow.models.dagrun import DagRun
from airflow.models.task_state_store import TaskStateStoreModel as Stored
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import and_, select

from airflow_torch.hooks.assets import AS_OF
from airflow_torch.hooks.state_store import KEY

__all__ = ["DagAccessEntity", "GetUserDep", "SessionDep", "requires_access_asset", "requires_access_dag"]


def stored_reports(dag_id: str) -> Any:
    """In the state store, each with its task instance and its DAG run."""
    return (
        select(
            *(DagRun.run_id, DagRun.run_type, DagRun.run_after, DagRun.logical_date),
            *(Stored.task_id, Stored.map_index, Stored.value),
            TaskInstance.__table__.c.rendered_map_index.label("map_label"),
            TaskInstance.state,
            TaskInstance.try_number,
        )
        .join(DagRun, DagRun.id == Stored.dag_run_id)
        .join(TaskInstance, _is_same_task(TaskInstance, Stored))
        .where(Stored.dag_id == dag_id, Stored.key == KEY)
    )


def deferred_reports(dag_id: str) -> Any:
    columns = XComModel.run_id, XComModel.task_id, XComModel.map_index, XComModel.value
    return select(*columns).where(XComModel.dag_id == dag_id, XComModel.key == KEY)


def model_events(dag_id: str) -> Any:
    """The events with a model, whoever sent them, of the assets that this DAG has sent a model to."""
    told = {key: AssetEvent.extra[key].as_string() for key in ("uri", "model_uri", "output_uri", AS_OF)}
    # Predictions are a dataset, and name the model that made them.
    is_no_dataset = AssetEvent.extra["fingerprint"].as_string().is_(None)
    has_model = (told["model_uri"].is_not(None) | told["output_uri"].is_not(None)) & is_no_dataset
    ours = select(AssetEvent.asset_id).where(AssetEvent.source_dag_id == dag_id, has_model)
    return (
        select(AssetModel.name.label("asset"), AssetEvent.source_dag_id, AssetEvent.timestamp)
        .add_columns(*(column.label(key) for key, column in told.items()))
        .join(AssetModel, AssetModel.id == AssetEvent.asset_id)
        .where(AssetEvent.asset_id.in_(ours), has_model)
    )


def _is_same_task(one: Any, other: Any) -> Any:
    names = "dag_id", "run_id", "task_id", "map_index"
    return and_(*(getattr(one, name) == getattr(other, name) for name in names))
