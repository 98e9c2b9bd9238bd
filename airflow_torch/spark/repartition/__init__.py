"""Decides which rows sit in which file. `plan` and `reuse` import no pyspark."""
