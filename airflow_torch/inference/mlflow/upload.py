"""Makes a pyfunc of a model's folder, and stores it among a run's artifacts.

python -m airflow_torch.inference.mlflow.upload FOLDER RUN_ID PATH

FOLDER holds the files in model/, and is worked in. The server and its credentials are in the environment.
"""

import json
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType, Array
from packaging.requirements import Requirement

from airflow_torch.datasets.columns.fields import is_list
from airflow_torch.errors import AirflowTorchError, serialize_error
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.inference.predictor import Predictor, load_predictor
from airflow_torch.packaging.bundle import pack_package, unpack
from airflow_torch.prepare.encoding.kinds.image import FittedImage
from airflow_torch.prepare.encoding.kinds.text import FittedText

_EXTRAS = {FittedImage: "images", FittedText: "text"}
# pyarrow is never pinned, since the full mlflow package has an upper bound for it.
_NOT_FOR_SERVING = ("airflow-torch", "apache-airflow", "pyarrow", "pyspark", "python")
_OUTPUT_TYPES = {"bool": "boolean", "int32": "integer", "int64": "long", "float": "float", "double": "double"}


def upload(folder: Path, run_id: str, path: str) -> None:
    predictor = load_predictor(folder / "model")
    unpack(pack_package(), folder / "code")
    mlflow.pyfunc.save_model(
        str(folder / "pyfunc"),
        python_model=str(Path(__file__).with_name("pyfunc.py")),
        artifacts={"model": str(folder / "model")},
        code_paths=[str(folder / "code" / "airflow_torch")],
        signature=_signature(predictor),
        pip_requirements=_requirements(predictor),
        # MLflow lets a caller set only the keys that are here.
        model_config={"device": "cpu", "batch_size": predictor.config.batch_size, "transform_kwargs": {}},
    )
    mlflow.MlflowClient().log_artifacts(run_id, str(folder / "pyfunc"), path)


def _signature(predictor: Predictor) -> ModelSignature | None:
    """The predictor checks the inputs' values. MLflow would refuse 3 for 3.0, and dates as text."""
    if not (names := list(predictor.raw_rows.types)):
        return None
    inputs = Schema([ColSpec(AnyType(), name, required=False) for name in names])
    for row in (
        dict.fromkeys(names),
        {name: _sample(kind) for name, kind in predictor.raw_rows.types.items()},
    ):
        with suppress(AirflowTorchError):  # the model may take no made-up row
            outputs = predictor.predict([row]).schema
            return ModelSignature(inputs, Schema([ColSpec(_type(one.type), one.name) for one in outputs]))
    return ModelSignature(inputs)


def _sample(kind: pa.DataType | None) -> Any:
    with suppress(pa.ArrowException):
        one = pa.scalar(1, pa.int32() if kind == pa.date32() else pa.int64())
        return one.cast(kind or pa.string()).as_py()
    return None


def _type(kind: pa.DataType) -> Any:
    if is_list(kind):
        return Array(_type(kind.value_type))
    name = "string" if pa.types.is_string(kind) else _OUTPUT_TYPES.get(str(kind))
    return mlflow.types.DataType[name] if name else AnyType()


def _requirements(predictor: Predictor) -> list[str]:
    """At training's versions, where those are known. A build such as +cpu is on no public index."""
    trained = ModelRecord.read_beside(predictor.config.model).provenance.get("libraries", {})
    pins = {
        name.lower(): f"{name}=={version.partition('+')[0]}"
        for name, version in trained.items()
        if not name.startswith(_NOT_FOR_SERVING)
    }
    extras = {"mlflow", *(_EXTRAS.get(type(one), "") for one in predictor.features.values())}
    return sorted((_runtime_requirements(extras) | pins).values())


def _runtime_requirements(extras: set[str]) -> dict[str, str]:
    """The provider's, less Airflow and Spark. MLflow adds itself."""
    return {
        one.name: f"{one.name}{one.specifier}"
        for one in map(Requirement, metadata.requires("airflow-torch") or ())
        if not one.name.startswith(("apache-airflow", "pyspark", "mlflow"))
        and (one.marker is None or any(one.marker.evaluate({"extra": extra}) for extra in extras))
    }


if __name__ == "__main__":
    try:
        upload(Path(sys.argv[1]), *sys.argv[2:])
    except AirflowTorchError as error:
        Path(sys.argv[1], "error.json").write_text(json.dumps(serialize_error(error)))
        sys.exit(1)
