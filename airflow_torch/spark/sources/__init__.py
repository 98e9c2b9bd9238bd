"""Finds and reads the rows of a repartition. `listing` imports no pyspark."""
