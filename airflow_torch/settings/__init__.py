"""What users write in a DAG or give to a script, and its checks. Light enough to import while parsing."""
