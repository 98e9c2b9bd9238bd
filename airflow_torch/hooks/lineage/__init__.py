"""What a task tells Airflow's OpenLineage provider. `task.py` is imported without it too."""
