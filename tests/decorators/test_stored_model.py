"""A class of a DAG file is stored with its model, though the ranks have neither that file nor Airflow."""

from pathlib import Path

import torch
from airflow.sdk.log import mask_secret

from airflow_torch import load_predictor
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.storage.location import Location

KNOWN = "known-to-airflow-alone"
DAG_FILE = f"""
    import os
    from dataclasses import dataclass
    import torch
    from torch.nn import Module

    WIDTH, LOGIN = 2, "{KNOWN}"

    @dataclass
    class Sizes:
        outputs: int = WIDTH + 1

    class Base(Module):
        @torch.no_grad()
        def fill(self, value): self.line.weight.fill_(value)
        def upload(self): return LOGIN

    @task.torchrun(env={{"OTHER": "stays behind"}})
    def train(value, password):
        from torch import nn
        from airflow_torch import training

        class Net(Base):
            def __init__(self, features, sizes=Sizes()):
                super().__init__()
                self.line = nn.Linear(WIDTH, sizes.outputs, bias=False)
            def forward(self, x): return self.line(x) + value

        os.remove(__file__)
        with training.start() as run:
            (model := Net(None)).fill(2)
            run.save_model(model, build=Net)
"""


def test_a_class_of_the_dag_file_loads_without_it(dag_file, rendered):
    mask_secret(KNOWN)
    train = dag_file(DAG_FILE).train
    operator, context = rendered(lambda: train(10, "hunter2222"))
    uri = operator.execute(context)["model_uri"]

    assert load_predictor(uri).model(torch.ones(2)).tolist() == [14, 14, 14]
    record, text = (
        ModelRecord.read_beside(Location.parse(uri)),
        Path(uri).with_name("model-record.json").read_text(),
    )
    assert record.provenance["arguments"] == {"value": 10, "password": "***"}
    assert record.build.packages == ["torch"]
    assert not [part for part in (KNOWN, "hunter2222", "stays behind") if part in text]
