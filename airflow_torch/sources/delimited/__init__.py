"""Delimited text, from bytes to typed Arrow columns. Nothing here imports pyspark."""
