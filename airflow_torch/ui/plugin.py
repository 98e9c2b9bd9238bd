"""Adds the Torch views: a static page, which asks Airflow for a report, and a route that lists trainings."""

from pathlib import Path
from typing import Any

from airflow.plugins_manager import AirflowPlugin
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from airflow_torch.hooks.compatibility import HAS_STATE_STORE

_ROUTE = "airflow-torch"


class _Page(StaticFiles):
    def file_response(self, *arguments: Any, **settings: Any) -> Response:
        response = super().file_response(*arguments, **settings)
        # Or a browser would go on with the old scripts after an upgrade.
        response.headers["Cache-Control"] = "no-cache"
        return response


class _Api:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Every task loads the plugins too, and has no use for the API server's modules.
        from airflow_torch.ui.trainings import app

        await app(scope, receive, send)


class TorchPlugin(AirflowPlugin):
    name = "airflow_torch"
    fastapi_apps = [  # noqa: RUF012
        {"name": "Torch API", "url_prefix": f"/{_ROUTE}/api", "app": _Api()},
        {
            "name": "Torch",
            "url_prefix": f"/{_ROUTE}",
            "app": _Page(directory=Path(__file__).with_name("static"), html=True),
        },
    ]
    # Each href is relative to the base of Airflow's page, so that it holds under any URL prefix.
    external_views = [  # noqa: RUF012
        {
            "name": "Torch",
            "destination": "task_instance",
            "url_route": "torch",
            "href": f"{_ROUTE}/index.html?dag={{DAG_ID}}&run={{RUN_ID}}&task={{TASK_ID}}&map={{MAP_INDEX}}",
        },
        {
            "name": "Torch",
            "destination": "dag",
            "url_route": "torch-compare",  # Airflow takes each route once
            "href": f"{_ROUTE}/index.html?dag={{DAG_ID}}",
        },
    ]
    if not HAS_STATE_STORE:  # the views would have nothing to read
        fastapi_apps, external_views = [], []
