"""What a task asks of Airflow: connections, assets, the state store and configuration."""
