"""A saved model as MLflow's pyfunc. Only a process of its own imports the modules here."""
