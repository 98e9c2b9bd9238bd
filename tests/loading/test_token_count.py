from types import SimpleNamespace

import pytest

from airflow_torch import features
from airflow_torch.loading.loader import Loader
from airflow_torch.loading.protocol import listening
from tests.support.prepare import land, run_prepare
from tests.support.text import save_tokenizer


@pytest.mark.parametrize("transform", [None, len])
def test_a_batch_counts_the_tokens_of_its_texts_without_padding(tmp_path, transform):
    (source := tmp_path / "source").mkdir()
    land(source, 1, text=[" ".join(["7"] * words) for words in range(1, 41)], ids=[[1, 2, 3]] * 40)
    tokenizer = save_tokenizer(tmp_path / "tokenizer")

    def counted(**fitted):
        told, prepared = [], run_prepare(tmp_path / "workspace", str(source), features=fitted)
        listener = SimpleNamespace(
            before_batch=lambda *_, **__: None, after_batch=lambda _, one: told.append(one)
        )
        with listening(listener):
            list(Loader(prepared, batch_size=4, shuffle=False, transform=transform, workers=0))
        return [batch.tokens for batch in told[:2]]

    assert counted(words=features.Tokens("text"), ids=features.Column("ids")) == [10, 26]
    assert counted(a=features.Tokens("text"), b=features.Text("text", tokenizer=tokenizer)) == [20, 52]
    assert counted(packed=features.Text("text", tokenizer=tokenizer, pack=16)) == [64, 64]
    assert counted(ids=features.Column("ids")) == [0, 0]
