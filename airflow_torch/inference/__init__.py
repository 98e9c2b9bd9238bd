"""What a saved model is, and rows through it. It needs neither Spark nor Airflow."""
