"""Packed text: prepare against the bare tokenizer, and loading against LitData. Run `benchmarks/text.sh`.

The corpus is the source code of the installed packages, in documents of up to 8,000 characters.
Nobody's imports are timed. Prepare's time has all the rest: it loads and stores the tokenizer, starts any
workers, reads Parquet, packs and commits. The bare tokenizer has its texts in memory, and keeps nothing.
"""

import argparse
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.turns import interleaved

PACK, BATCH_SIZE = 1024, 32
DOCUMENT_CHARACTERS = 8000
LOAD_SECONDS = 2.0


def write_corpus(file: Path, megabytes: int) -> None:
    texts, size = [], 0
    for source in sorted(Path(np.__file__).parents[1].rglob("*.py")):
        text = source.read_text(errors="ignore")
        texts += [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
        if (size := size + len(text)) >= megabytes * 1e6:
            break
    pq.write_table(pa.table({"body": texts}), file, row_group_size=500)


def prepare(data: Path, corpus: Path, *, reuse: bool) -> dict[str, Any]:
    from airflow_torch import PrepareOperator, features

    text = features.Text("body", tokenizer=data / "tokenizer", pack=PACK)
    workspace = data / "workspace"
    return PrepareOperator(
        task_id="prepare", workspace=workspace, dataset=str(corpus), features={"ids": text}, reuse=reuse
    ).execute({})


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare_preparing(data: Path, corpus: Path, rounds: int) -> None:
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    import airflow_torch.operators.prepare
    import airflow_torch.prepare.job  # noqa: F401

    AutoTokenizer.from_pretrained(data / "tokenizer")  # which does most of its imports
    texts = pq.read_table(corpus)["body"].to_pylist()
    tokenizer, counts = Tokenizer.from_file(str(data / "tokenizer/tokenizer.json")), {}

    def bare() -> None:
        """Its fastest call, which uses every core and computes no offsets."""
        for at in range(0, len(texts), 1000):
            counts[at] = sum(map(len, tokenizer.encode_batch_fast(texts[at : at + 1000])))

    shutil.rmtree(data / "workspace", ignore_errors=True)
    anew = partial(prepare, data, corpus, reuse=False)
    theirs, ours = interleaved(rounds, partial(seconds, bare), partial(seconds, anew))
    tokens = sum(counts.values())
    print(f"{tokens:,} tokens in {len(texts):,} documents, on {os.cpu_count()} cores")
    print(f"bare tokenizer: {tokens / theirs / 1e6:.2f} million tokens a second")
    print(f"prepare: {tokens / ours / 1e6:.2f}, which is {theirs / ours:.2f} of that")


def _token_blocks(files: list[str], index: int) -> Iterator[Any]:
    import torch

    for rows in pa.ipc.open_file(files[index]).read_all()["ids"].chunks:
        yield torch.from_numpy(rows.flatten().to_numpy().copy())


def litdata_batches(files: list[str], folder: Path, workers: int) -> Iterable[Any]:
    """The same tokens, as uint16, in the chunks of 64 MB that its manual advises."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader, optimize

    if not (folder / "index.json").exists():
        blocks, inputs = partial(_token_blocks, files), list(range(len(files)))
        size = PACK * 32768
        optimize(blocks, inputs, str(folder), chunk_size=size, item_loader=TokensLoader(), num_workers=1)
        # It leaves "spawn" set for the whole process, which would slow every DataLoader's start.
        multiprocessing.set_start_method("fork", force=True)
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(block_size=PACK), shuffle=True)
    return StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers)


def tokens_a_second(batches: Iterable[Any], ids_of: Callable[[Any], Any]) -> float:
    """In millions, over whole epochs, as the int64 that an embedding takes."""
    began, tokens = time.perf_counter(), 0
    while time.perf_counter() - began < LOAD_SECONDS:
        tokens += sum(ids_of(batch).long().numel() for batch in batches)
    return tokens / (time.perf_counter() - began) / 1e6


def compare_loading(data: Path, corpus: Path, rounds: int) -> None:
    from airflow_torch import open_dataset, training

    result = prepare(data, corpus, reuse=True)
    files, folder = open_dataset(result).files(), data / f"litdata-{result['fingerprint']}"
    counts = (0, os.cpu_count() or 1)
    peers = [partial(tokens_a_second, litdata_batches(files, folder, n), lambda ids: ids) for n in counts]

    def ours() -> float:
        """A new loader each time, so that the first epoch reads the files."""
        return tokens_a_second(training.Loader(result, batch_size=BATCH_SIZE), lambda batch: batch["ids"])

    own, *theirs = interleaved(rounds, ours, *peers)
    for workers, rate in zip(counts, theirs, strict=True):
        print(f"LitData's TokensLoader, {workers} workers: {rate:.1f} million tokens a second")
    print(f"Loader, with the positions too: {own:.1f}, which is {own / max(theirs):.1f} times the better")


if __name__ == "__main__":
    parts = {"prepare": compare_preparing, "load": compare_loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds `tokenizer`")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (text_file := options.data / f"corpus-{options.megabytes}.parquet").exists():
        write_corpus(text_file, options.megabytes)
    for part in options.parts:
        parts[part](options.data, text_file, options.rounds)
