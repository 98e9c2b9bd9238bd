"""Encodes the rows with the fitted features, surveys them on the way, and stores each unit."""

import logging

import pyarrow as pa

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.prepare.bad_rows import check_bad_rows, check_splits_left, path_columns
from airflow_torch.prepare.chunks import Chunk, plan_chunks
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.fitted import Fitted
from airflow_torch.prepare.encoding.kinds.text import FittedText
from airflow_torch.prepare.output import StoredSchema
from airflow_torch.prepare.profile import Survey
from airflow_torch.prepare.steps.transform import FeatureRows, empty_batch
from airflow_torch.prepare.steps.work import Work
from airflow_torch.prepare.tasks import EncodeTask, columns_of
from airflow_torch.prepare.text_packing import TokenizeTask, pack_text

log = logging.getLogger(__name__)


def encode(work: Work, rows: FeatureRows, fitted: dict[str, Fitted], survey: Survey) -> pa.Schema:
    """Returns the stored schema."""
    packed = apply_features(fitted, empty_batch(rows.columns)).schema
    config, files, outputs = work.config, rows.files, work.unstored()
    paths = path_columns(config.features, rows.schema, files)
    read = [files.columns.get(c, c) if files else c for c in columns_of(config.features)]
    selected = select_schema(rows.schema, list(dict.fromkeys([*read, *paths.values()])))
    readers = rows.readers(outputs)
    for output, splits in zip(outputs, readers, strict=True):
        output.rows = {split: sum(one.shard.rows for one in some) for split, some in splits.items()}
        output.bad_rows = []
    chunks = plan_chunks(*readers, has_files=bool(files))
    if outputs:
        log.info("Encoding %s.", ", ".join(fitted))
    name, text = next(iter(fitted.items()))
    if isinstance(text, FittedText) and text.pack:
        tokenize = TokenizeTask(selected, name, text.unpacked(), work.writer, survey)
        return _pack(work, tokenize, text.pack, chunks)
    schema, first_rows = StoredSchema(lambda _: packed, work.writer), work.first_rows()
    schema.add(one for one in work.outputs if one.part)
    work.place(chunks, outputs)
    for chunk in chunks:
        chunk.first_row += first_rows[outputs[chunk.unit]][chunk.split]
    task = EncodeTask(selected, fitted, work.writer, paths, config.max_bad_rows, survey, files=files)
    bad_rows = work.bad_rows()
    check_bad_rows(bad_rows, config.max_bad_rows)
    for output, results in work.by_unit(task, chunks, outputs):
        written, surveys = [], []
        for _, (shards, bad, surveyed) in results:
            written += shards
            surveys.append(surveyed)
            bad_rows += bad
            check_bad_rows(bad_rows, config.max_bad_rows)
            output.bad_rows += [one._replace(row=one.row - first_rows[output][one.split]) for one in bad]
        whole = survey.merged(surveys)
        output.figures, output.spreads = whole.figures(), whole.spreads
        work.finish(output, written, schema)
    check_splits_left({shard.split for one in work.outputs for shard in one.shards}, bad_rows)
    return schema.common()


def _pack(work: Work, task: TokenizeTask, size: int, chunks: list[Chunk]) -> pa.Schema:
    """Packed rows belong to no one unit, so the first holds them all."""
    written, surveys = pack_text(task, size, chunks, work.mapper)
    for unit, output in enumerate(work.outputs):
        own = (found for chunk, found in zip(chunks, surveys, strict=True) if chunk.unit == unit)
        output.figures, output.is_built = task.survey.merged(own).figures(), True
    work.outputs[0].shards = written
    return written[0].schema
