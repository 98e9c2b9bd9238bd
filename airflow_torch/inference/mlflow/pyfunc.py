"""The entry point of a registered model. MLflow runs a copy of it, beside our runtime's code."""

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from airflow_torch.inference.predictor import load_predictor


class TorchModel(PythonModel):
    def load_context(self, context: Any) -> None:
        """`model_config` holds arguments of `load_predictor`, such as `device`."""
        self.predictor = load_predictor(context.artifacts["model"], **(context.model_config or {}))

    # MLflow would take annotations for the model's signature.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
        predictions = self.predictor.predict(model_input).to_pandas()
        if isinstance(model_input, pd.DataFrame):
            predictions.index = model_input.index
        return predictions


set_model(TorchModel())
