import json

from airflow_torch.errors import ConfigurationError, deserialize_error, serialize_error
from airflow_torch.storage.retries import StoreRefusedError


def test_an_error_crosses_as_its_nearest_public_class_with_its_notes():
    error = StoreRefusedError("refused")
    error.add_note("a note")

    arrived = deserialize_error(json.loads(json.dumps(serialize_error(error))))

    assert (type(arrived), str(arrived)) == (ConfigurationError, "refused\na note")
