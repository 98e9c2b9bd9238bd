"""Fits features on the train split, and applies them to a batch. Each kind is one module in `kinds`."""
