"""Decides which rows sit in which file. `config` imports no pyspark."""
