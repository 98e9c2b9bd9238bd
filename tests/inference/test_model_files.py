"""Saving and loading in both layouts, in one process."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from airflow_torch.errors import ConfigurationError, DamagedDataError, NonFiniteLossError
from airflow_torch.inference import saving, tensor_files, tensor_rows
from airflow_torch.inference.model_header import read_metadata
from airflow_torch.inference.model_inputs import ModelInputs, trained_features
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.inference.weights import load_model
from airflow_torch.spark.predict.config import model_files
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import files_of

INDEX = "model.safetensors.index.json"


def layers(count=3):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))  # 80 bytes each


def save(model, folder, max_file_bytes=80):
    return ModelWriter(model.state_dict(), max_file_bytes).write(Location.parse(folder), ModelInputs())


def assert_loads(expected, place):
    load_model(model := layers(len(expected)), place)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def names_in(folder):
    return sorted(
        file.name for file in folder.iterdir() if file.name not in ("features.json", "model-record.json")
    )


def test_one_file_has_the_bytes_that_the_library_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_rows, "PIECE_BYTES", 16)
    state = {str(dtype): torch.arange(1, 16).view(5, 3).to(dtype) for dtype in tensor_files._CODES}
    state |= {'é "q"\n': torch.tensor(2.0), "empty": torch.ones(0, 3), "thin": torch.ones(3, 0)}
    state |= {"turned": torch.arange(6.0).view(2, 3).T, "column": torch.arange(6.0).view(1, 6)[:, 2]}
    file = ModelWriter(state).write(Location.parse(tmp_path), ModelInputs())

    dense = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    save_file(dense, theirs := tmp_path / "theirs", metadata := read_metadata(file))
    # The library writes the metadata in a random order.
    orders = (read_metadata(Location.parse(theirs)), dict(sorted(metadata.items())))
    found, wanted = (json.dumps(one, separators=(",", ":")).encode() for one in orders)
    assert file.read_bytes() == theirs.read_bytes().replace(found, wanted)

    model = nn.Module()
    for number, value in enumerate(state.values()):
        model.register_buffer(f"b{number}", value.clone())
    before = (file := save(model, tmp_path, 1 << 20)).read_bytes()
    for buffer in model.buffers():
        buffer.copy_(torch.full(buffer.shape, 64))
    load_model(model, file.uri)
    assert save(model, tmp_path, 1 << 20).read_bytes() == before


def test_saving_again_leaves_only_the_new_model(tmp_path):
    (tmp_path / "notes.safetensors").touch()
    for max_file_bytes, files in ((1000, 1), (80, 3), (160, 2), (240, 1)):
        file = save(model := layers(), tmp_path, max_file_bytes)
        shards = [f"model-0000{n}-of-0000{files}.safetensors" for n in range(1, files + 1)]
        assert names_in(tmp_path) == [
            *([*shards, INDEX] if files > 1 else ["model.safetensors"]),
            "notes.safetensors",
        ]
        for place in (tmp_path, file.uri, {"model_uri": file.uri}):
            assert_loads(model, place)


def test_nan_leaves_the_earlier_model(tmp_path):
    save(old := layers(), tmp_path)
    nn.init.constant_((new := layers())[2].bias, torch.nan)
    with pytest.raises(NonFiniteLossError, match=r"'2\.bias'"):
        save(new, tmp_path)
    assert_loads(old, tmp_path)


@pytest.mark.parametrize("sizes", [(80, 80, 80, 80), (1000, 80, 160, 1000, 1000)])
def test_a_save_that_breaks_off_leaves_the_earlier_model(tmp_path, monkeypatch, sizes):
    folder, content = Location.parse(tmp_path), saving.file_content
    file = save(old := layers(), tmp_path, sizes[0])
    for size in sizes[1:]:
        with monkeypatch.context() as patch:
            patch.setattr(
                saving,
                "file_content",
                lambda part, *rest: 1 / 0 if "2.bias" in part else content(part, *rest),
            )
            with pytest.raises(ZeroDivisionError):
                ModelWriter(layers().state_dict(), size).write(folder, ModelInputs(transform="other"))
        assert_loads(old, tmp_path)
        assert trained_features(file) == {}

        file = ModelWriter((old := layers()).state_dict(), size).write(
            folder, ModelInputs(transform=str(size))
        )
        assert_loads(old, tmp_path)
        assert names_in(tmp_path) == sorted(one.name for one in files_of(file))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("model-00002-of-00003.safetensors", None, DamagedDataError, "model-00002-of-00003"),
        (
            "model-00002-of-00003.safetensors",
            lambda old: old[:-1],
            DamagedDataError,
            "not a whole safetensors",
        ),
        (INDEX, lambda old: old[:-1], DamagedDataError, "not valid JSON"),
        (INDEX, lambda old: b"[]", DamagedDataError, "no index"),
        (INDEX, lambda old: old.replace(b"model-00001", b"model-00002"), DamagedDataError, "0.weight"),
        (
            INDEX,
            lambda old: old.replace(b"model-00001", b"../model-00001"),
            DamagedDataError,
            "no file beside",
        ),
        (INDEX, lambda old: old.replace(b'version": 2', b'version": 3'), ConfigurationError, "Upgrade"),
    ],
)
def test_damage_is_named(tmp_path, name, change, error, message):
    save(layers(), tmp_path)
    file = tmp_path / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(error, match=message):
        load_model(layers(), tmp_path)


def test_an_index_knows_its_features_and_predict_watches_every_file(tmp_path):
    index = save(layers(), tmp_path)
    watched = {entry.location.name for entry in model_files(index)}
    assert watched == {"features.json", "model-record.json", *names_in(tmp_path)}
    ModelInputs(transform="other").write_beside(index)
    with pytest.raises(ConfigurationError, match=r"another features\.json"):
        trained_features(index)


def test_only_a_pretrained_model_may_have_weights_to_spare(tmp_path, caplog):
    save_file((stored := layers()).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ConfigurationError, match=r"no place for '2\.bias', '2\.weight'"):
        load_model(layers(2), tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with caplog.at_level(logging.WARNING):
        assert_loads(stored[:2], tmp_path)
    assert "'2.bias'" in caplog.text
    with pytest.raises(ConfigurationError, match=r"Nothing is stored for '3\.weight', '3\.bias'"):
        load_model(layers(4), tmp_path)


def test_tied_weights_are_stored_under_each_name_and_must_agree(tmp_path):
    tied = layers(2)
    tied[1].weight = tied[0].weight
    assert load_file(save(tied, tmp_path, 1000).uri).keys() == tied.state_dict().keys()
    with pytest.raises(ConfigurationError, match=r"ties '1\.weight' to '0\.weight'"):
        load_model(tied, save(layers(2), tmp_path).uri)


def test_lazy_and_meta_models_are_loaded(tmp_path):
    save(stored := layers(1), tmp_path, 64)
    for model in (nn.Sequential(nn.LazyLinear(4)), layers(1).to("meta")):
        load_model(model, tmp_path)
        torch.testing.assert_close(model.state_dict(), stored.state_dict(), rtol=0, atol=0)
    for model in (nn.Sequential(nn.Linear(4, 5)), nn.Sequential(nn.Linear(4, 5, device="meta"))):
        with pytest.raises(ConfigurationError, match=r"(?s)Build the same model.*0\.bias"):
            load_model(model, tmp_path)
