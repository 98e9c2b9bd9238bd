import io
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import UserDict
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from airflow_torch.errors import ConfigurationError, DataError, SignalError
from airflow_torch.training import Loader
from tests.support.datasets import write_dataset

IMAGES = pa.schema([("id", pa.int64()), pa.field("image", pa.binary(), metadata={"image_size": "8"})])


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    table = pa.table([range(192), list(map(jpeg, range(192)))], schema=IMAGES)
    return write_dataset(tmp_path_factory.mktemp("photos"), {"train": table}, kind="arrow", block_bytes=4000)


def noisy(batch):
    draws = [random.random(), np.random.rand(), torch.rand(()).item()]
    return {**batch, "draws": np.array(draws)}


def plain(batches):
    return [{name: one.tolist() for name, one in batch.items()} for batch in batches]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_text_and_bytes_come_as_lists(tmp_path, device):
    rows = {"city": ["Oslo", None], "raw": [b"\0", b""], "words": [["a", "b"], []]}
    kind = pa.array(["x", "y"]).dictionary_encode()
    table = pa.table({**rows, "kind": kind, "turns": [[{"role": "user"}], None], "n": [1, 2]})
    pq.write_table(table, tmp_path / "rows.parquet")
    loader = Loader(tmp_path, batch_size=2, shuffle=False, device=device)
    for _ in range(3):  # later epochs come from memory
        [batch] = loader
        assert batch.pop("n").device.type == device
        assert batch == {**rows, "kind": ["x", "y"], "turns.role": [["user"], None]}
        batch["words"][0].clear()


def test_crops_are_the_same_pixel_for_pixel_at_any_world_size(photos):
    def global_batches(size, state=None):
        ranks = [
            Loader(photos, global_batch_size=32, augment=True, rank=rank, world_size=size, workers=size % 3)
            for rank in range(size)
        ]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        return [
            {int(n): one.tolist() for part in step for n, one in zip(part["id"], part["image"], strict=True)}
            for step in zip(*ranks, strict=True)
        ]

    saver = Loader(photos, global_batch_size=32, augment=True, rank=0, world_size=8)
    assert next(iter(saver))["image"].shape == (4, 3, 8, 8)
    unbroken = global_batches(8)
    for size in (1, 3, 12, 32):
        assert global_batches(size, saver.state_dict()) == unbroken[1:]


def test_each_epoch_has_its_own_crops_and_an_evaluation_has_the_centre(photos):
    loader = Loader(photos, batch_size=64, shuffle=False, augment=True)
    centres = plain(Loader(photos, batch_size=64, shuffle=False))
    assert centres != plain(loader) != plain(loader)
    assert plain(loader.all_batches()) == centres


def test_a_random_transform_is_the_same_with_any_workers_and_after_a_resume(photos):
    settings = {"batch_size": 32, "augment": True, "transform": lambda batch: noisy(batch)}
    alone, loader = Loader(photos, workers=0, **settings), Loader(photos, workers=2, **settings)
    first, second = plain(alone), plain(alone)
    assert len({draw for batch in first + second for draw in batch["draws"]}) == 3 * 12
    assert plain(islice(loader, 2)) == first[:2]
    state = loader.state_dict()
    assert plain(loader) + plain(loader) == first[2:] + second
    loader.load_state_dict(state)
    assert plain(loader) == first[2:]
    copy = pickle.loads(pickle.dumps(Loader(photos, **settings)))
    assert plain(DataLoader(copy, batch_size=None, num_workers=2, multiprocessing_context="fork")) == first


def test_ranks_draw_differently_and_the_loop_s_generators_are_left_alone(numbered):
    def draws_after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return noisy({})["draws"].tolist()

    dataset = numbered(40)
    one, other = (
        Loader(dataset, batch_size=4, transform=noisy, workers=0, rank=rank, world_size=2) for rank in (0, 1)
    )
    assert set(next(iter(one))["draws"].tolist()).isdisjoint(next(iter(other))["draws"].tolist())
    assert draws_after(lambda: list(one)) == draws_after(list)


def test_a_worker_lasts_sees_changes_and_reports_its_failures(numbered):
    class OddError(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} {other}")

    def work(batch):
        if mode == "raise" and 20 in batch["id"]:
            raise KeyError("no such word")
        if mode == "odd":
            raise OddError("cannot", "travel")
        if mode == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid(), torch.ones(2, 3, dtype=torch.bfloat16), torch.eye(2, 3).T, torch.empty(0)

    mode, loader = "work", Loader(numbered(40), batch_size=10, shuffle=False, transform=work, workers=1)
    pid, halves, turned, _ = next(iter(loader))
    assert (halves.dtype, turned.tolist()) == (torch.bfloat16, [[1, 0], [0, 1], [0, 0]])
    mode, had = "raise", []
    with pytest.raises(KeyError) as caught:
        had.extend(batch[0] for batch in loader)
    assert had == [pid, pid] != [os.getpid()] * 2
    assert 'raise KeyError("no such word")' in "".join(traceback.format_exception(caught.value))
    mode = "odd"
    with pytest.raises(Exception, match="OddError: cannot travel"):
        list(loader)
    mode = "die"
    with pytest.raises(SignalError, match="signal 9"):
        list(loader)


def test_a_transform_that_cannot_travel_runs_in_the_loop_unless_workers_were_asked_for(numbered, caplog):
    lock, dataset = threading.Lock(), numbered(20)
    settings = {"batch_size": 10, "transform": lambda batch: {"locked": lock.locked()}}
    assert list(Loader(dataset, **settings)) == [{"locked": False}] * 2
    assert "loop's thread" in caplog.text
    with pytest.raises(ConfigurationError, match=r"(?s)lock.*workers=0"):
        list(Loader(dataset, workers=1, **settings))


def test_whatever_a_transform_returns_goes_to_the_device(numbered):
    def nested(batch):
        return UserDict(ids=batch["id"]), [{"ids": batch["id"], "text": ["a"]}]

    [(mapping, [inner])] = Loader(numbered(10), batch_size=10, transform=nested, workers=0, device="meta")
    assert (mapping["ids"].is_meta, inner["ids"].is_meta, inner["text"]) == (True, True, ["a"])


def test_a_killed_rank_leaves_no_worker_even_a_busy_one(numbered):
    code = """
import sys
from airflow_torch.training import Loader
def stuck(batch):
    print("busy", flush=True)
    sum(range(10**12))  # holds the GIL
list(Loader(sys.argv[1], batch_size=10, transform=stuck, workers=1))
"""
    dataset = numbered(20)
    command = [sys.executable, "-c", code, str(getattr(dataset, "uri", dataset))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as rank:
        try:
            assert rank.stdout.readline() == "busy\n"
            children = psutil.Process(rank.pid).children(recursive=True)
            mapped = [area.path for child in children for area in child.memory_maps()]
        finally:
            rank.kill()
        began = time.monotonic()
        assert rank.stdout.read() == ""  # the worker holds this pipe for as long as it lives
    assert time.monotonic() - began < 5
    assert not [path for path in mapped if path.startswith("/dev/shm")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment": True}, "features.Image"),
        ({"transform": "flip"}, "must be a function"),
        ({"workers": -1}, "workers"),
        ({"transform": lambda batch: None, "workers": 0}, "returned None"),
    ],
)
def test_wrong_arguments_are_refused(numbered, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        list(Loader(numbered(10), batch_size=5, **settings))


def test_a_broken_picture_names_its_column(tmp_path):
    pq.write_table(pa.table([[1], [jpeg(1)[:-200]]], schema=IMAGES), tmp_path / "rows.parquet")
    with pytest.raises(DataError, match="Column 'image': the picture is broken"):
        list(Loader(tmp_path, batch_size=1))
