"""The task's side of a training: builds the job as plain data, starts it, and follows it to its result.

`training` does that from top to bottom. `launcher` says how to add a back end.
"""
