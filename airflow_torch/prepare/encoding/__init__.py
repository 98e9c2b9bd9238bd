"""Fits features on the train split, and applies them to a batch."""
