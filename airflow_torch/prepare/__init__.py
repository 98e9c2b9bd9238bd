"""Turns a dataset's rows into numbers: transform, fit, encode. `job.py` has the steps."""
