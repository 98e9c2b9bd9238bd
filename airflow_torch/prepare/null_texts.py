"""The texts that a CSV gave as null, so that a predictor reads them in raw rows as training did."""

from collections.abc import Collection
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.lists import is_text
from airflow_torch.datasets.dataset import Dataset

_SAMPLED_BLOCKS = 8


def find_null_texts(source: Dataset, categories: Collection[str]) -> dict[str, set[str]]:
    """By column. `categories` are those that no code or tokenizer reads, so that a null breaks nothing."""
    details = source.manifest.details
    texts = {
        name: {"", *column.get("missing", ())}
        for name, column in details.get("csv", {}).get("columns", {}).items()
        if column["type"] == "string"
        and name in source.schema.names
        and is_text(source.schema.field(name).type)
    }
    if not details.get("refined") or not (doubtful := [name for name in texts if name not in categories]):
        return texts
    # refine may have filled the nulls, or made such texts itself. Only the rows tell.
    blocks = islice(source.blocks(), _SAMPLED_BLOCKS)
    rows = pa.concat_tables(reader.read(index, doubtful) for reader, index in blocks)
    for name in doubtful:
        values = rows[name]
        kept = values.filter(pc.is_in(values, pa.array(texts[name], values.type))).unique().to_pylist()
        texts[name] = texts[name].difference(kept) if values.null_count else set()
    return {name: found for name, found in texts.items() if found}
