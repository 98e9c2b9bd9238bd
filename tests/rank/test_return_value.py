import dataclasses
import datetime
import enum
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from airflow.sdk.log import mask_secret
from airflow.sdk.serde import deserialize, serialize

from airflow_torch.decorators.arguments import mask_known_secrets
from airflow_torch.errors import ConfigurationError
from airflow_torch.node.events import EventWriter, read_head
from airflow_torch.rank.return_value import MOST_BYTES, as_xcom
from airflow_torch.storage.location import Location

Score = dataclasses.make_dataclass("Score", ["f1"])
LOOP = []
LOOP.append(LOOP)


def test_a_value_becomes_data_that_an_xcom_gives_back_unchanged():
    value = as_xcom(
        {
            "tensors": (torch.tensor(0.5, requires_grad=True), torch.tensor([[1, math.nan]]).bfloat16()),
            "numpy": [
                np.float32(0.25),
                np.int8(3),
                np.bool_(True),
                np.str_("é"),
                np.arange(2),
                np.longdouble(2),
            ],
            np.int64(7): [math.inf, None, Score(np.float64("nan"))],
            "others": [Path("/a"), datetime.date(2026, 1, 2), enum.Enum("Side", {"LEFT": "l"}).LEFT],
        }
    )

    expected = {
        "tensors": [0.5, [[1.0, None]]],
        "numpy": [0.25, 3, True, "é", [0, 1], 2.0],
        "7": [None, None, {"f1": None}],
        "others": ["/a", "2026-01-02", "l"],
    }
    assert repr(value) == repr(expected)
    assert deserialize(json.loads(json.dumps(serialize(value), allow_nan=False))) == expected


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"best": [1, torch.nn.Identity()]}, r"value\['best'\]\[1\] is a Identity"),
        (torch.zeros(1).expand(10**12), "over 1 MiB"),
        (torch.empty(10**12, 0), "over 1 MiB"),
        ([["x" * 1000] * 1000] * 10**6, "over 1 MiB"),
        ("é" * (MOST_BYTES // 2), "over 1 MiB"),
        (torch.zeros(2, device="meta"), "cannot be read"),
        (LOOP, "nested over 32"),
        ({1: "a", "1": "b"}, "same as text"),
        ({(1, 2): 0}, "has the key"),
        ({"__classname__": "x"}, "has the key"),
        ("a\0", "NUL"),
        (2**64, "over 64 bits"),
        (b"bytes", "is a bytes"),
    ],
    ids=lambda part: part if isinstance(part, str) and part.isprintable() and len(part) < 40 else "",
)
def test_anything_else_is_refused_with_its_place_and_the_advice(value, words):
    with pytest.raises(ConfigurationError, match=f"{words}.*AIRFLOW_TORCH_OUTPUT"):
        as_xcom(value)


def test_secrets_in_the_values_keys_are_masked_and_the_events_own_keys_stay(tmp_path):
    secrets = ["dummy-first-key", "dummy-second-key"]
    for secret in secrets:
        mask_secret(secret)
    value = [{"by_url": {f"db://{secret}": n for n, secret in enumerate(secrets)}}]
    events = EventWriter(Location.parse(tmp_path), 0, [*secrets, "result", "exit_code"], pause=1)
    events.close({"exit_code": 0, "result": {"value": value}})

    expected = [{"by_url": {"db://***": 0, "db://*** (2)": 1}}]
    assert mask_known_secrets(value) == expected
    outcome = read_head(Location.parse(tmp_path), 0)["outcome"]
    assert (outcome["exit_code"], outcome["result"]) == (0, {"value": expected})
