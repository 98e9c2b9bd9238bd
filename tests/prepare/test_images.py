import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset, training
from airflow_torch.errors import DataError
from airflow_torch.features import Image, Label
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.predictor import Predictor
from airflow_torch.inference.report import ScoringReport
from airflow_torch.storage.location import Location
from tests.support.predict import saved
from tests.support.prepare import run_prepare, stored

FEATURES = {"pixels": Image("content", size=8), "y": Label("label")}


def picture(width, height, kind="JPEG"):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(content := io.BytesIO(), kind)
    return content.getvalue()


GOOD = [picture(20, 12), picture(9, 9, "PNG"), picture(120, 60)]
CUT = picture(120, 60)[:900]


def photos(contents, first=0):
    paths = [f"/photos/{first + row}.jpg" for row in range(len(contents))]
    return pa.table({"path": paths, "label": paths, "content": pa.array(contents, pa.binary())})


def bad_rows(result):
    return json.loads(Path(result["uri"], "bad_rows.json").read_text())["rows"]


def test_only_a_far_too_large_picture_is_stored_anew(workspace, source):
    result = run_prepare(workspace, source(train=photos(GOOD)), features=FEATURES)
    *small, large = stored(result)["pixels"]
    assert small == GOOD[:2]
    assert PIL.Image.open(io.BytesIO(large)).size == (32, 16)
    assert open_dataset(result).schema.field("pixels").metadata == {b"image_size": b"8"}


def test_predict_gets_the_loaders_pixels_and_names_a_broken_picture(workspace, source, tmp_path):
    result = run_prepare(workspace, source(train=photos(GOOD)), features=FEATURES)
    [batch] = training.Loader(result, batch_size=3, shuffle=False)
    assert (batch["pixels"].shape, batch["pixels"].dtype) == ((3, 3, 8, 8), torch.uint8)
    model = Location.parse(saved(torch.nn.Linear(1, 1), result, tmp_path / "model"))
    config = ScoringConfig(
        model, lambda _: torch.nn.Linear(1, 1), predict=lambda _, one: one["pixels"].long()
    )
    scorer = Predictor(config, torch.device("cpu"))

    [scored] = scorer.score(photos(GOOD).to_batches(), ["path"], ScoringReport())
    assert scored["prediction"].to_pylist() == batch["pixels"].tolist()
    with pytest.raises(DataError, match=r"path /photos/1\.jpg cannot be scored.*broken"):
        list(scorer.score(photos([GOOD[0], CUT]).to_batches(), ["path"], ScoringReport()))


def test_the_limit_counts_the_bad_rows_of_all_tasks(workspace, source, chunk_per_block):
    dataset = source(train=[photos([GOOD[0], CUT]), photos([None], 2), photos([b"text", GOOD[1]], 3)])
    result = run_prepare(workspace, dataset, features=FEATURES, max_bad_rows="3")
    assert stored(result) == {"pixels": GOOD[:2], "y": [0, 4]}
    assert [(bad["row"], bad["file"]) for bad in bad_rows(result)] == [
        (n, f"/photos/{n}.jpg") for n in (1, 2, 3)
    ]
    assert open_dataset(result).manifest.details["bad_rows"] == 3

    with pytest.raises(DataError, match=r"/photos/3\.jpg is a bad row, one more than the 2 allowed"):
        run_prepare(workspace, dataset, features=FEATURES, max_bad_rows=2)
    with pytest.raises(DataError, match=r"/photos/1\.jpg is a bad row\. .* is broken"):
        run_prepare(workspace, dataset, features=FEATURES)


@pytest.mark.parametrize(
    ("columns", "arguments", "name"),
    [
        ({"content": [GOOD[0], CUT]}, {}, "Row 1 of 'train'"),
        ({"content": [CUT], "path": ["https://me:pw@host/a.jpg?key=k"]}, {}, "https://host/a.jpg"),
        ({"content": [CUT], "path": ["a.jpg"]}, {"transform": lambda batch: batch}, "a.jpg"),
        ({"image": [{"bytes": CUT, "path": "b.jpg"}]}, {}, "b.jpg"),
    ],
)
def test_a_bad_row_is_named_by_what_there_is(workspace, source, columns, arguments, name):
    features = {"pixels": Image("content" if "content" in columns else "image.bytes")}
    with pytest.raises(DataError, match=f": {name} is a bad row"):
        run_prepare(workspace, source(train=pa.table(columns)), features=features, **arguments)


def test_a_split_of_only_bad_rows_and_a_column_of_paths_are_refused(workspace, source):
    dataset = source(train=photos(GOOD), valid=photos([CUT]))
    with pytest.raises(DataError, match="Every row of split 'valid' is bad"):
        run_prepare(workspace, dataset, features=FEATURES, max_bad_rows=5)
    with pytest.raises(AirflowFailException, match="If it holds paths, name it in prefetch_files"):
        run_prepare(workspace, dataset, features={"pixels": Image("path")})
