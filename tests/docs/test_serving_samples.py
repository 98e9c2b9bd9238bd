"""The serving guide, with its service under a real server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from torch import nn

from airflow_torch.training import Loader
from tests.docs.manual import DOCS
from tests.support.predict import saved

samples = pytest.mark.samples


def build(fitted):
    return nn.Linear(fitted["x"].width, 1)


def fare(model, batch):
    return {"fare": model(batch["x"]).squeeze(1)}


@pytest.fixture
def expected(stage):
    """Saves the guide's model. Gives its fare for a distance and an hour."""
    dataset, folder = stage.prepared_trips(), stage.folder / "models/fares"
    fitted = Loader(dataset, batch_size=1).features
    saved(model := build(fitted), dataset, folder, build=build, predict=fare)

    def by_hand(*values):
        parts = zip(values, fitted["x"].mean, fitted["x"].std, model.weight[0].tolist(), strict=True)
        total = sum((value - mean) / std * weight for value, mean, std, weight in parts if value is not None)
        return {"fare": pytest.approx(total + model.bias.item(), abs=1e-5)}

    return by_hand


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None))
    (thread := threading.Thread(target=server.run)).start()
    try:
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        port = server.servers[0].sockets[0].getsockname()[1]
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@samples("serving#serving-a-model", "serving#without-the-stored-code")
def test_with_and_without_the_stored_code(stage, expected):
    assert stage.run(0)["fares"] == [expected(3.1, 9), expected(12, None)]
    assert stage.run(1)["predictor"].predict([{"hour": 9}]).to_pylist() == [expected(None, 9)]


@samples("serving#an-http-service")
def test_the_service(stage, expected):
    assert len([line for line in stage.source().splitlines() if line]) <= 10

    with serving(stage.run()["app"]) as client, ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda km: client.post("/predict", json=[{"distance": km}]).json(), range(40))
        assert list(answers) == [[expected(km, None)] for km in range(40)]
        refusal = client.post("/predict", json=[{}, {}, {"distance": "far"}])

    assert refusal.status_code == 422
    assert refusal.json()["detail"] in (DOCS / "guides/serving.md").read_text()
