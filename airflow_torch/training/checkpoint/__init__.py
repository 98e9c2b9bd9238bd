"""Checkpoints: what goes into one, how it is stored, and when."""
