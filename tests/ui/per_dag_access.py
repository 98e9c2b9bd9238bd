"""Airflow's simple auth manager has no rights by DAG, so this narrows those of two users.

`outsider` may see only `publishing` and `stored`. `clerk` may see every DAG, but neither XComs nor assets.
"""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAccess(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        if user.username == "outsider" and details and details.id not in (None, "publishing", "stored"):
            return False
        if user.username == "clerk" and request.get("access_entity") == DagAccessEntity.XCOM:
            return False
        return super().is_authorized_dag(user=user, details=details, **request)

    def is_authorized_asset(self, *, user, **request):
        return user.username != "clerk" and super().is_authorized_asset(user=user, **request)
