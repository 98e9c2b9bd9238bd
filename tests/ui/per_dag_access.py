"""Airflow's simple auth manager has no rights by DAG, so this adds one user who may see only `publishing`."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAccess(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        if user.username == "outsider" and details and details.id not in (None, "publishing"):
            return False
        return super().is_authorized_dag(user=user, details=details, **request)
