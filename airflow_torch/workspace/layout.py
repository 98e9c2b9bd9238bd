"""The names by which tasks and cleanup both know the folders and files of a workspace."""

DATASETS = "datasets"
RUNS = "runs"
# The name of a dataset's folder, under its reuse key.
ATTEMPT_PATTERN = r"\d{8}T\d{6}-[0-9a-f]{8}"

# Beside the datasets of a reuse key, or the run folders of a task: names the latest.
CURRENT_NAME = "current.json"
# Written before any shard, so that an unfinished folder is never taken for plain Parquet.
ATTEMPT_NAME = "attempt.json"
# In a run folder that never succeeded, once its task has started afresh.
ABANDONED_NAME = "abandoned.json"
# Cleanup writes it before it deletes anything. From then on, no task uses the folder.
REMOVED_NAME = "removed.json"

# In a run folder.
OWNER_NAME = "owner.json"
PUBLISHED_NAME = "published.json"
SNAPSHOT_NAME = "snapshot.json"
CHECKPOINTS = "checkpoints"
# What the script has written in its working directory, until the run succeeds.
WORK = "work"
ABOVE = "_above"  # in WORK, it stands for ".."
MIRROR_INDEX_NAME = ".airflow-torch-index.json"
TENSORBOARD = "tensorboard"
# One name, so that a retry's file replaces the last one and no step is there twice.
EVENTS_NAME = "events.out.tfevents.0.airflow-torch"
# There too, and in the folder of each later fit.
HISTORY_NAME = "metrics.jsonl"
METRIC_PARTS = "metric-parts"
TIMELINE_NAME = "timeline.json"
# In a try's output.
MODEL_NAME = "model.safetensors"

FIT_PATTERN = r"fit-\d+"


def fit_name(number: int) -> str:
    """A fit is one call of `training.start`, Lightning's `fit` or the Trainer's `train`, counted from 1."""
    return f"fit-{number}"
