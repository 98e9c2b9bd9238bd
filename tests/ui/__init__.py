# Makes this a package to pytest, so that its Airflow ends with its last test.
