import json
import pickle
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import GPT2Config, GPT2LMHeadModel

from airflow_torch import open_dataset, training
from airflow_torch.datasets.attachments import ATTACHMENT_NAME
from airflow_torch.errors import ConfigurationError, DamagedDataError, DataError
from airflow_torch.features import Label, Text
from airflow_torch.inference.batches import BatchBuilder
from airflow_torch.inference.model_inputs import ModelInputs, check_warm_start
from airflow_torch.inference.report import ScoringReport
from airflow_torch.prepare import pool
from airflow_torch.prepare.encoding.kinds import text as text_kind
from airflow_torch.storage.location import Location
from airflow_torch.training.integrations.hf_batches import Collator
from tests.support.predict import saved
from tests.support.prepare import run_prepare, stored
from tests.support.text import END, START, ids_of, save_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def prepare(workspace, source, tokenizer):
    def run(*files, name="ids", fitted_from=None, **options):
        tables = [pa.table({"body": pa.array(texts, pa.string())}) for texts in files]
        features = {name: Text("body", **{"tokenizer": tokenizer, **options})}
        return run_prepare(workspace, source(train=tables), features=features, fitted_from=fitted_from)

    return run


def loader_of(result):
    return training.Loader(result, batch_size=100, shuffle=False)


def as_lists(batch):
    return {name: values.tolist() for name, values in dict(batch).items()}


def packed_by_hand(texts, size):
    documents = [[*ids_of(text), END] for text in texts if text]
    tokens = [(token, place) for document in documents for place, token in enumerate(document)]
    tokens += [(END, 0)] * (-len(tokens) % size)
    rows = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return {
        "ids": [[token for token, _ in row] for row in rows],
        "ids_positions": [[min(place, at) for at, (_, place) in enumerate(row)] for row in rows],
    }


def test_rows_are_padded_and_the_trainer_gets_their_mask(prepare):
    [batch] = loader_of(prepare(["1 2 3 4 5", None, "7"], name="input_ids"))
    assert batch["input_ids"].dtype == torch.int64
    assert as_lists(Collator(None, ["input_ids", "attention_mask"])(batch)) == {
        "input_ids": [[4, 5, 6, 7, 8], [0] * 5, [10, 0, 0, 0, 0]],
        "attention_mask": [[1] * 5, [0] * 5, [1, 0, 0, 0, 0]],
    }


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"max_length": "4"}, [[START, 4, 5, END]]),
        ({"max_length": 2, "special_tokens": False}, [[4, 5]]),
        ({"pack": 5}, [[START, 4, 5, 6, END]]),
        ({"pack": 2, "max_length": 4}, [[START, 4], [5, END]]),
    ],
)
def test_special_tokens_survive_a_cut_and_the_end_token_is_not_doubled(prepare, tmp_path, options, ids):
    wrapping = save_tokenizer(tmp_path / "wrapping", template="<s> $A </s>")
    assert stored(prepare(["1 2 3"], tokenizer=wrapping, **options))["ids"] == ids


TEXTS = st.none() | st.lists(st.integers(0, 49).map(str), max_size=12).map(" ".join)


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(files=st.lists(st.lists(TEXTS, min_size=1, max_size=3), max_size=5), size=st.integers(2, 20))
def test_packed_rows_are_the_documents_end_to_end_however_they_lie_in_files(
    prepare, chunk_per_block, files, size
):
    files = [*files, ["7"]]
    wanted = packed_by_hand([text for texts in files for text in texts], size)
    assert stored(prepare(*files, pack=size)) == wanted


def test_workers_pack_each_split_by_itself(workspace, source, tokenizer, in_workers, monkeypatch):
    monkeypatch.setattr(pool, "TOKENIZER_THREADS", 1)
    monkeypatch.setattr(text_kind, "_BYTES_AT_ONCE", 100)
    texts = [" ".join(map(str, range(count % 30))) for count in range(200)]
    table = pa.table({"body": texts})
    dataset = source(train=[table[:1], table[1:70], table[70:]], valid=[table[:5], table[5:9]])
    result = run_prepare(workspace, dataset, features={"ids": Text("body", tokenizer=tokenizer, pack=16)})

    assert stored(result, "valid") == packed_by_hand(texts[:9], 16)
    batches = list(loader_of(result))
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    assert {values.dtype for values in joined.values()} == {torch.int64}
    assert as_lists(joined) == packed_by_hand(texts, 16)
    listed = {Path(file) for split in result["rows"] for file in open_dataset(result).files(split)}
    assert set(Path(result["uri"]).rglob("*.arrow")) == listed


def test_packed_rows_saved_at_8_ranks_resume_at_3_12_and_32_with_the_same_global_batches(prepare):
    result = prepare([" ".join(map(str, range(n % 7, n % 43 + 7))) for n in range(150)], pack=8)

    def global_batches(size, state=None):
        ranks = [training.Loader(result, global_batch_size=64, rank=r, world_size=size) for r in range(size)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        return [
            {name: [row for part in step for row in part[name].tolist()] for name in ("ids", "ids_positions")}
            for step in zip(*ranks, strict=True)
        ]

    saver = training.Loader(result, global_batch_size=64, rank=0, world_size=8)
    next(iter(saver))
    rest = global_batches(8)[1:]
    assert len(rest) > 3
    for size in (3, 12, 32):
        assert global_batches(size, saver.state_dict()) == rest


def test_by_the_positions_a_hugging_face_model_keeps_documents_apart(prepare):
    [batch] = loader_of(prepare(["1 2", "3 4 5"], pack=8))
    model = GPT2LMHeadModel(GPT2Config(vocab_size=53, n_embd=8, n_layer=1, n_head=2)).eval()
    together = model(batch["ids"], position_ids=batch["ids_positions"], use_cache=False).logits
    torch.testing.assert_close(together[:, 3:7], model(batch["ids"][:, 3:7]).logits)


def test_the_stored_tokenizer_serves_once_its_source_and_the_dataset_are_gone(prepare, tmp_path):
    own = save_tokenizer(tmp_path / "own")
    first = prepare(["1 2"], tokenizer=own, pack=4)
    shutil.rmtree(own)
    assert "<unk>" not in json.dumps(first) + Path(first["uri"], "manifest.json").read_text()
    pickled = pickle.dumps(loader_of(first).features)
    model = Location.parse(saved(torch.nn.Linear(1, 1), first, tmp_path / "model"))
    shutil.rmtree(first["uri"])

    assert pickle.loads(pickled)["ids"].tokenizer.decode([4, END]) == "1 </s>"
    second = prepare(["3"], tokenizer=own, fitted_from=model.uri)
    assert stored(second)["ids"] == [[6]]
    check_warm_start(model, open_dataset(second).manifest)
    builder = BatchBuilder(ModelInputs.read_beside(model), torch.device("cpu"))
    assert as_lists(builder(pa.record_batch({"body": ["1 2 3 4 5", "7 8", None]}), ScoringReport())) == {
        "ids": [[4, 5, 6, 7], [10, 11, 0, 0], [0] * 4],
        "ids_lengths": [4, 2, 0],
        "ids_positions": [[0, 1, 2, 3], [0, 1, 0, 0], [0] * 4],
    }


def test_a_tokenizer_may_grow_but_not_give_an_id_to_another_token(prepare, tmp_path):
    model = Location.parse(saved(torch.nn.Linear(1, 1), prepare(["1"]), tmp_path / "model"))
    grown = prepare(["55"], tokenizer=save_tokenizer(tmp_path / "a", words=range(60)), fitted_from=model.uri)
    check_warm_start(model, open_dataset(grown).manifest)
    assert loader_of(grown).features["ids"].vocab_size == 63

    other = save_tokenizer(tmp_path / "b", words=range(1, 60))
    with pytest.raises(AirflowFailException, match="gives its ids to other tokens"):
        prepare(["1"], tokenizer=other, fitted_from=model.uri)
    with pytest.raises(ConfigurationError, match="id 3 now stands for another value"):
        check_warm_start(model, open_dataset(prepare(["1"], tokenizer=other)).manifest)


def test_a_dataset_is_reused_until_its_tokenizer_changes_or_is_damaged(prepare, tmp_path):
    own = save_tokenizer(tmp_path / "own")
    first = prepare(["1"], tokenizer=own)
    assert prepare(["1"], tokenizer=own)["reused"]
    [file] = Path(first["uri"]).glob("*.zip")
    assert ATTACHMENT_NAME.fullmatch(file.name)  # by which cleanup knows it

    file.write_bytes(b"cut")
    assert len(list(loader_of(first))) == 1  # which never reads it
    with pytest.raises(DamagedDataError, match="does not match its checksum"):
        loader_of(first).features["ids"].tokenizer  # noqa: B018
    assert not prepare(["1"], tokenizer=own)["reused"]
    save_tokenizer(own, words=range(1, 9))
    assert stored(prepare(["1"], tokenizer=own))["ids"] == [[3]]


def test_bad_arguments_name_their_cure(workspace, source, tokenizer, tmp_path):
    dataset = source(train=pa.table({"body": ["1"], "stars": [1]}))
    endless = save_tokenizer(tmp_path / "endless", end=None, template="<s> $A </s>")
    for features, message in [
        ({"a": Text("body", tokenizer=tokenizer, pack=4), "y": Label("stars")}, r"\['y'\] would belong"),
        ({"a": Text("stars", tokenizer=tokenizer)}, "Text needs text, and found int64"),
        ({"a": Text("body", tokenizer="")}, "tokenizer is needed"),
        ({"a": Text("body", tokenizer=object())}, "a folder that save_pretrained wrote"),
        (
            {"a": Text("body", tokenizer=tmp_path / "absent")},
            "Feature 'a': the tokenizer .* cannot be loaded",
        ),
        ({"a": Text("body", tokenizer=endless, pack=4)}, "Set its eos_token"),
        ({"a": Text("body", tokenizer=endless, max_length=1)}, "above the 2 special tokens"),
    ]:
        with pytest.raises(AirflowFailException, match=message):
            run_prepare(workspace, dataset, features=features)


def test_no_text_and_too_long_a_text_are_refused(prepare, monkeypatch):
    with pytest.raises(DataError, match="no text to pack in split 'train'"):
        prepare([None, "", " "], pack=4)
    monkeypatch.setattr(text_kind, "MAX_TEXT_BYTES", 4)
    with pytest.raises(DataError, match="column 'body': a text has 5 bytes"):
        prepare(["1 2 3"], pack=4)
