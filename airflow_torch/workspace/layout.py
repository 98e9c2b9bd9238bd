"""The name of every folder and file in a workspace. Those of shards are in their dataset's manifest.

datasets/<reuse key>/
    current.json                  names the latest dataset of this key
    <time>-<id>/                  a dataset: attempt.json, then <split>/part-*, then manifest.json
datasets/parts/<family>/
    <key>-<time>-<id>/            a part, which datasets share: <split>/part-*, then part.json
datasets/.unfinished/             a lock file for each dataset that is being written
runs/<dag>/<DAG run>/<task>/
    current.json                  the latest try, and its run folder
    <n>/                          a run folder: one set of inputs, from the first try to success
        owner.json                the one try that may save, and whose output folder it writes to
        snapshot.json             its code
        published.json            once its model has gone out as an asset event
        abandoned.json            with its inputs, if the task left it before it had succeeded
        mlflow.json               what MLflow is told of it, beside its history
        checkpoints/              and fit-<n>/ in it for a later fit, or a framework's
            try-<n>-<serial>-step-<step>/    a Run's, with a receipt rank-<r>-of-<n>.json from each rank
            frozen-try-.../       frozen weights, which later checkpoints share
            checkpoint-<step>/    a framework's, with one receipt.json
        work/                     what the script wrote in its working directory, until it succeeds
        metrics.jsonl, metric-parts/, timeline.json, tensorboard/, and fit-<n>/ for each later fit
        try-<n>/
            output/               on a remote store, a later try goes on in it once this one has ended
            nodes/<node>.json     each agent's heartbeat
            stop.json             asks the agents to stop
            job/                  for agents on other hosts
                watcher.json      the heartbeat of the task or trigger, and how far its log has come
                <node>.json       each agent's state and latest events; <node>-<n>.json, its earlier ones
                record.json       of a job that outlives its task: all that another needs to attach
                code.bin          its code, encrypted
                meeting-*.json    where its nodes have told each other their addresses
                restarts.json     how many starts in a row have saved nothing
usage/<folder's digest>/          a mark for each try that has used that folder
claims/<asset's digest>/          the lock of the tasks that publish to that asset
pins/<digest>.json                the model that one DAG run gets for an asset; beside it, their locks
mlflow-unsent/<connection's digest>/<key>/    what MLflow has missed of a run: its histories, then mlflow.json
.cleanup-<folder's digest>-<id>   a cleanup is about to delete that folder
"""

import re
import uuid
from datetime import UTC, datetime

DATASETS = "datasets"
RUNS = "runs"
USAGE = "usage"
PINS = "pins"
PUBLISH_LOCKS = "claims"
MLFLOW_UNSENT = "mlflow-unsent"
# Notices lie in the workspace itself, since a full disk may have no room for a new folder.
NOTICE_PREFIX = ".cleanup-"

CURRENT_NAME = "current.json"
# Cleanup writes it in a dataset or run folder before it deletes anything. From then on, no task uses that.
REMOVED_NAME = "removed.json"

PARTS = "parts"  # in DATASETS
PART_NAME = "part.json"

UNFINISHED = ".unfinished"
# Written before any shard, so that an unfinished folder is never taken for plain Parquet.
UNFINISHED_MARKER = "attempt.json"

OWNER_NAME = "owner.json"
SNAPSHOT_NAME = "snapshot.json"
PUBLISHED_NAME = "published.json"
ABANDONED_NAME = "abandoned.json"
MLFLOW_NAME = "mlflow.json"
CHECKPOINTS = "checkpoints"
FROZEN_PREFIX = "frozen-"
FRAMEWORK_RECEIPT_NAME = "receipt.json"
WORK = "work"
PARENT_DIR = "_above"  # in WORK, it stands for ".."
MIRROR_INDEX_NAME = ".airflow-torch-index.json"
HISTORY_NAME = "metrics.jsonl"
METRIC_PARTS = "metric-parts"
TIMELINE_NAME = "timeline.json"
TENSORBOARD = "tensorboard"
# One name, so that a retry's file replaces the last one and no step is there twice.
TENSORBOARD_EVENTS_NAME = "events.out.tfevents.0.airflow-torch"

OUTPUT = "output"
MODEL_NAME = "model.safetensors"  # in OUTPUT
MODEL_INDEX_NAME = "model.safetensors.index.json"  # in its place, for a model in several files
HEARTBEATS = "nodes"
STOP_NAME = "stop.json"
JOB_FOLDER = "job"
# In JOB_FOLDER:
WATCHER_NAME = "watcher.json"
RECORD_NAME = "record.json"
CODE_NAME = "code.bin"
RESTARTS_NAME = "restarts.json"


def new_dataset_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"


def fit_name(number: int) -> str:
    """A fit is one call of `training.start`, Lightning's `fit` or the Trainer's `train`, counted from 1."""
    return f"fit-{number}"


def try_name(number: int) -> str:
    return f"try-{number}"


def checkpoint_name(attempt: int, serial: int, step: int) -> str:
    return f"try-{attempt:04d}-{serial:08d}-step-{step}"


def receipt_name(rank: int, ranks: int) -> str:
    return f"rank-{rank}-of-{ranks}.json"


def framework_checkpoint_name(step: int) -> str:
    """As the Hugging Face Trainer names it."""
    return f"checkpoint-{step}"


def heartbeat_name(node: int) -> str:
    return f"{node}.json"


def event_head_name(node: int) -> str:
    return f"{node}.json"


def event_segment_name(node: int, number: int) -> str:
    return f"{node}-{number}.json"


def meeting_name(meeting: str, turn: int, node: int) -> str:
    return f"meeting-{meeting}-{turn}-{node}.json"


# Regular expressions for single names.
ATTEMPT_PATTERN = r"\d{8}T\d{6}-[0-9a-f]{8}"
PART_PATTERN = rf"[0-9a-f]{{32}}-{ATTEMPT_PATTERN}"
FIT_PATTERN = r"fit-\d+"
TRY_PATTERN = r"try-\d+"
# Their groups are the arguments of the functions above.
CHECKPOINT_PATTERN = r"try-(\d+)-(\d+)-step-(?P<step>\d+)"
RECEIPT_PATTERN = r"rank-(\d+)-of-(\d+)\.json"
FRAMEWORK_CHECKPOINT_PATTERN = r"checkpoint-(\d+)"
ANY_RECEIPT = re.compile(rf"{RECEIPT_PATTERN}|{re.escape(FRAMEWORK_RECEIPT_NAME)}")

# For paths in a workspace.
DATASET_PATTERN = rf"{DATASETS}/[^/]+/{ATTEMPT_PATTERN}"
FAMILY_PATTERN = rf"{DATASETS}/{PARTS}/[0-9a-f]{{32}}"
TASK_PATTERN = rf"{RUNS}/[^/]+/[^/]+/[^/]+"

# For paths in a run folder. Cleanup deletes nothing else there, so a new file must be added to these.
_IN_FIT = rf"({FIT_PATTERN}/)?"
_JOB_FOLDERS = f"({JOB_FOLDER}|mail)"  # a killed task of the first release may have left the second
_IN_JOB = "|".join(map(re.escape, (WATCHER_NAME, RECORD_NAME, CODE_NAME, RESTARTS_NAME, "control.json")))
RUN_SUBFOLDER = re.compile(
    rf"{CHECKPOINTS}|{WORK}|{FIT_PATTERN}|{_IN_FIT}{METRIC_PARTS}|{TENSORBOARD}(/{FIT_PATTERN})?"
    rf"|{TRY_PATTERN}(/({_JOB_FOLDERS}|{HEARTBEATS}|{OUTPUT}))?"
)
RUN_FILE = re.compile(
    rf"{ABANDONED_NAME}|{SNAPSHOT_NAME}|{MLFLOW_NAME}"
    rf"|{_IN_FIT}({HISTORY_NAME}|{TIMELINE_NAME}|{METRIC_PARTS}/[\d-]+\.jsonl)"
    rf"|{TENSORBOARD}/{_IN_FIT}{re.escape(TENSORBOARD_EVENTS_NAME)}"
    rf"|{TRY_PATTERN}/({re.escape(STOP_NAME)}|{HEARTBEATS}/\d+\.json)"
    rf"|{TRY_PATTERN}/{_JOB_FOLDERS}/({_IN_JOB}|(meeting)?[\d-]+\.json)"
)
IN_OUTPUT = re.compile(rf"{TRY_PATTERN}/{OUTPUT}/")
# The task hands these folders to its script, so whatever is in them is the task's.
WRITTEN_BY_SCRIPT = re.compile(rf"{CHECKPOINTS}/|{WORK}/|{IN_OUTPUT.pattern}")
ONLY_FOR_RESUMING = re.compile(
    rf"({CHECKPOINTS}|{SNAPSHOT_NAME}|{_IN_FIT}{METRIC_PARTS}|{TRY_PATTERN}/{JOB_FOLDER})(/|$)"
)
