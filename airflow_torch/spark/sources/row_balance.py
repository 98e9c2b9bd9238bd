"""Rows in against rows out, from what a job knows anyway: footers, a table's log, a first pass over text.

Counting in Spark's plan would keep a filter in `refine` from skipping files, or from reaching a database.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.formats import BINARY, COLUMNAR
from airflow_torch.sources.listing import Listing, Source, unique_files

ROWS_READ = "rows_read"  # in a manifest's details: what the readers gave, where that is known


class RowBalance(NamedTuple):
    """`rows_in` and the `changes` add up to `rows_out`."""

    rows_in: int | None  # None where nothing has counted what refine got
    changes: list[tuple[str, int]]  # in their order; refine's is what it added less what it removed
    rows_out: int

    @classmethod
    def of(cls, details: Mapping[str, Any], rows_out: int, *, has_refine: bool) -> "RowBalance":
        """From a manifest. Its counts are those of the whole source, whichever parts were reused."""
        found = details.get("left_out", {})  # a prediction's may say why batches lacked an entry
        left_out = {reason: rows for reason, rows in found.items() if isinstance(rows, int)}
        unmatched = details.get("unmatched_rows", 0)
        refined = rows_out + unmatched
        read = details.get(ROWS_READ) if has_refine else refined
        changes = [
            *((f"left out as {reason}", -rows) for reason, rows in left_out.items()),
            *([] if read is None else [_refine_change(refined - read)]),
            ("matched no split", -unmatched),
        ]
        rows_in = None if read is None else read + sum(left_out.values())
        return cls(rows_in, [(reason, rows) for reason, rows in changes if rows], rows_out)

    def __str__(self) -> str:
        first = "those before refine are not counted" if self.rows_in is None else f"{self.rows_in:,} in"
        changes = "".join(f", {abs(rows):,} {reason}" for reason, rows in self.changes)
        return f"Rows: {first}{changes}, {self.rows_out:,} out."


def _refine_change(rows: int) -> tuple[str, int]:
    return ("added by refine" if rows > 0 else "removed by refine"), rows


def count_rows_read(source: Source, report: ReadReport) -> int | None:
    """Call it once the source has been read. It opens nothing."""
    listings = source.all_listings
    if not source.is_listed or len(unique_files(listings)) < sum(len(one.files or ()) for one in listings):
        return None  # a first pass sees a file once, though two splits name it
    scanned = {one.format for one in listings if one.format in report.rows}
    counts: list[int | None] = [report.rows[name] for name in scanned]
    counts += [rows for one in listings if one.format not in scanned for rows in _rows_of_files(one, source)]
    return None if None in counts else sum(filter(None, counts))


def _rows_of_files(listing: Listing, source: Source) -> list[int | None]:
    if listing.snapshot:
        return [piece.live_rows for piece in listing.snapshot.files]
    if listing.format in COLUMNAR:  # with an option that chooses among the files, no footer is read
        return [footer.rows if (footer := source.footers.get(one.file)) else None for one in listing.pieces]
    if listing.format == BINARY and source.options.keys() <= {"recursivefilelookup"}:
        return [len(listing.pieces)]
    return [None]
