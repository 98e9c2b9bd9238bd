"""The route that lists a DAG's trainings. Airflow's own API would take a request for each report.

It gives a viewer only what that API would: each part is behind the check of the route that serves it there.
"""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import AwareDatetime
from sqlalchemy import Select, desc, func
from sqlalchemy.orm import Session

from airflow_torch.hooks.assets import AS_OF, Event
from airflow_torch.reports.comparison import contest_row, training_row
from airflow_torch.ui import internals
from airflow_torch.ui.internals import DagAccessEntity, GetUserDep, SessionDep, requires_access_dag

MOST_TRAININGS = 500
_MOST_VERDICTS = 4 * MOST_TRAININGS  # contests, and events: a model may go to several assets
_HEAD_LENGTH = 64  # a report begins with its version and its kind

app = FastAPI(openapi_url=None)


@app.get(
    "/dags/{dag_id}/trainings",
    dependencies=[
        Depends(requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)),
        Depends(requires_access_dag("GET", DagAccessEntity.RUN)),
    ],
)
def list_trainings(
    dag_id: str,
    request: Request,
    user: GetUserDep,
    session: SessionDep,
    task_id: str | None = None,
    until: AwareDatetime | None = None,
    limit: Annotated[int, Query(ge=1, le=MOST_TRAININGS)] = MOST_TRAININGS,
) -> JSONResponse:
    """The latest first. `until` is the latest `run_after` of a DAG run."""
    if dag_id == "~":  # for which Airflow's check asks about no DAG in particular
        raise HTTPException(400, "Name one DAG: trainings are not listed across DAGs.")

    def may(check: Callable[..., None]) -> bool:
        try:
            check(request, user)
        except HTTPException:
            return False
        return True

    reports = internals.stored_reports(dag_id)
    if until:
        reports = reports.where(reports.selected_columns.run_after <= until)
    stored, is_cut = _latest_trainings(session, reports, task_id, limit)
    deferred, contests, publications = {}, [], None
    if stored:
        contests = _contests(session, reports, since=stored[-1].run_after)
        if may(requires_access_dag("GET", DagAccessEntity.XCOM)):
            deferred = {_key(row): row.value for row in session.execute(internals.deferred_reports(dag_id))}
        if may(internals.requires_access_asset("GET")):
            may_read = cache(lambda source: source is None or may(requires_access_dag("GET", None, source)))
            publications = _publications(session, dag_id, may_read)
    trainings = [row for one in stored if (row := _training(one, deferred.get(_key(one))))]
    listed = {"trainings": trainings, "contests": contests, "publications": publications}
    left_out = {"is_cut": is_cut, "unreadable": len(stored) - len(trainings)}
    return JSONResponse(listed | left_out, headers={"Cache-Control": "no-store"})


def _latest_trainings(
    session: Session, reports: Select[Any], task_id: str | None, limit: int
) -> tuple[list[Any], bool]:
    query = _of_kind(reports, "training")
    if task_id is not None:
        query = query.where(query.selected_columns.task_id == task_id)
    rows = list(session.execute(query.limit(limit + 1)))
    if len(rows) <= limit:
        return rows, False
    # The best of half a sweep would mislead.
    whole_runs = [row for row in rows if row.run_id != rows[-1].run_id]
    return whole_runs or rows[:limit], True


def _of_kind(reports: Select[Any], kind: str) -> Select[Any]:
    """Told in the database, so that the large reports of other kinds stay there."""
    columns = reports.selected_columns
    is_of_kind = func.substr(columns.value, 1, _HEAD_LENGTH).like(f'%"kind":%"{kind}"%')
    order = desc(columns.run_after), desc(columns.run_id), columns.task_id, columns.map_index
    return reports.where(is_of_kind).order_by(*order)


def _key(row: Any) -> tuple[str, str, int]:
    return row.run_id, row.task_id, row.map_index


def _training(row: Any, deferred: Any) -> dict[str, Any] | None:
    stored = json.loads(row.value)
    if (own := training_row(stored)) is None:
        return None
    # A task that has woken runs for some seconds before it reports again. static/task.js chooses alike.
    is_away = row.state != "running" or stored.get("is_deferred")
    later = training_row(deferred) if own["state"] == "running" and is_away else None
    return _address(row) | {
        "label": row.map_label if row.map_label != str(row.map_index) else None,
        "date": (row.logical_date or row.run_after).isoformat(),
        "is_scheduled": row.run_type not in ("manual", "operator_triggered"),
        "is_deferred": later is not None,
        "instance": {"state": row.state, "try_number": row.try_number},
        "report": later or own,
    }


def _address(row: Any) -> dict[str, Any]:
    return dict(zip(("run_id", "task_id", "map_index"), _key(row), strict=True))


def _contests(session: Session, reports: Select[Any], since: datetime) -> list[dict[str, Any]]:
    query = _of_kind(reports, "contest").where(reports.selected_columns.run_after >= since)
    rows = session.execute(query.limit(_MOST_VERDICTS))
    return [_address(row) | contest for row in rows if (contest := contest_row(json.loads(row.value)))]


def _publications(session: Session, dag_id: str, may_read: Callable[[str | None], bool]) -> list[Any]:
    """Of an asset's models, the current one is that which a task gets: see `last_event`."""
    query = internals.model_events(dag_id)
    latest = query.order_by(desc(query.selected_columns.timestamp)).limit(_MOST_VERDICTS)
    events = [event for event in session.execute(latest) if may_read(event.source_dag_id)]
    events.sort(key=lambda event: (Event({AS_OF: event.as_of}, event.timestamp).as_of, event.timestamp))
    current = {event.asset: event for event in events}
    return [
        {"asset": one.asset, "uri": one.uri, "model": one.model_uri, "is_current": one is current[one.asset]}
        for one in events
    ]
