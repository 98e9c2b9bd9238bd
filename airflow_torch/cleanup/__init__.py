"""Removes old datasets and training runs from a workspace."""
