"""What an `Asset` stands for in an argument: its last result, the same throughout a DAG run."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from airflow.sdk import Asset

from airflow_torch.hooks.assets import RunDates, has_result, last_event
from airflow_torch.hooks.installation_key import installation_key
from airflow_torch.hooks.task_state import claimant_of, is_running_in
from airflow_torch.storage.location import Location
from airflow_torch.workspace.pins import Pin

log = logging.getLogger(__name__)


def pinned_result(
    asset: Asset,
    context: Mapping[str, Any],
    workspace: Location,
    check_stop: Callable[[], None],
    *,
    is_required: bool,
) -> Mapping[str, Any] | None:
    """Only its URIs. With `is_required`, finding none leaves the choice open, for the task's next try."""
    as_of, me = RunDates.of(context).as_of, claimant_of(context)

    def choose() -> Mapping[str, Any] | None:
        event = last_event(asset, has_result)
        if event and event.as_of > as_of:
            log.info(
                "This DAG run is for %s, so it passes over what %s has from later dates, up to %s.",
                *(f"{as_of:%F %T %Z}", asset.name, f"{event.as_of:%F %T %Z}"),
            )
            event = last_event(asset, lambda one: has_result(one) and one.as_of <= as_of)
        return event and {key: event.extra[key] for key in ("model_uri", "uri") if key in event.extra}

    # A run that is deleted and triggered again may have the same id.
    run = [installation_key(), me.dag_id, me.run_id, str(getattr(context.get("dag_run"), "run_after", ""))]
    pin = Pin(workspace, [asset.name, asset.uri], run)
    result = pin.read_or_choose(choose, me, is_running_in(context), check_stop, keeps_none=not is_required)
    if result:
        uri = result.get("model_uri") or result.get("uri")
        log.info("Throughout this DAG run, %s stands for %s", asset.name, uri)
    return result
