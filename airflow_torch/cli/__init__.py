"""The airflow-torch command."""
