"""A row for each picture, with its class: from a folder for each class, or from WebDataset's tar shards."""

import io
import json
import re
import tarfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import pyarrow as pa

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.binary import LARGEST_FILE
from airflow_torch.sources.compression import decompress
from airflow_torch.sources.file_reader import FileReader, ReadReport, ReadRequest
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.storage.location import ListedFile, Location

_SCHEMA = pa.schema({"path": "string", "label": "string", "content": "binary"})
_IMAGE = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|p[bgp]m)$", re.IGNORECASE)
_SHARD = re.compile(r"\.(tar(\.(gz|bz2|zst))?|tgz)$", re.IGNORECASE)
_LABEL = re.compile(r"\.(cls|class|label|json)$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)|(__MACOSX|_temporary|@eaDir|\$RECYCLE\.BIN)/|Thumbs\.db$)")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)(_?set)?(?![a-z])", re.I)
_ENDINGS = re.compile(r"(\.[A-Za-z]\w*)+$")  # 7.left.jpg belongs to the sample 7, and cat.7.jpg to cat.7
_FETCH_BYTES = 4 << 20
_LONGEST_LABEL = 1000


@dataclass
class LeftOut:
    """How many files were left out for each reason, and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, path: object) -> None:
        self.counts[reason] += 1
        self.examples.setdefault(reason, _printable(path))

    def record(self, report: ReadReport) -> None:
        if self.counts:
            report.details["left_out"] = dict(Counter(report.details.get("left_out")) + self.counts)
        for reason, count in self.counts.items():
            report.note(f"Files left out as {reason}: {count:,}, such as {self.examples[reason]}.")


@dataclass
class ImageFolder:
    """What a listing holds."""

    labels: dict[Location, str | None] = field(default_factory=dict)  # of each picture; None for a shard
    left_out: LeftOut = field(default_factory=LeftOut)
    merged: set[str] = field(default_factory=set)  # folders such as train and val

    def record(self, report: ReadReport) -> None:
        self.left_out.record(report)
        if self.merged:
            report.note(
                f"The folders {sorted(self.merged)[:5]} are read as one. To keep them apart, pass "
                "source={'train': ..., 'valid': ...}."
            )


def find_images(folder: Location, entries: list[ListedFile], *, is_one_of_several: bool) -> ImageFolder:
    """With `is_one_of_several`, the source is a list, whose folders may be the classes."""
    found, pictures = ImageFolder(), {}
    paths = {entry: entry.location.relative_to(folder) for entry in entries}
    folders = {path[: slash.start()] for path in paths.values() for slash in re.finditer("/", path)}
    for entry, path in paths.items():
        if reason := _why_left_out(path, entry.size, _SHARD):
            found.left_out.add(reason, entry.location)
        elif not _SHARD.search(path):
            _check_size(entry.location, entry.size)
            pictures[entry.location] = path.split("/")[:-1]
        elif _SHARD.sub("", path) in folders:  # its pictures would be there twice
            found.left_out.add("already unpacked", entry.location)
        else:
            found.labels[entry.location] = None
    labels = _classes(pictures, found.merged)
    own = folder.name if is_one_of_several and not _SPLIT.fullmatch(folder.name) else None
    for file in pictures:
        if labels and file not in labels:
            found.left_out.add("in no class's folder", file)
        else:
            found.labels[file] = labels.get(file, own)
    return found


def _classes(pictures: dict[Location, list[str]], merged: set[str]) -> dict[Location, str]:
    """A picture's class is the first of its folders that is neither a split nor only a wrapper."""
    below: dict[str, dict[Location, list[str]]] = defaultdict(dict)
    for file, folders in pictures.items():
        if folders:
            below[folders[0]][file] = folders[1:]
    nests = {name for name, inside in below.items() if 2 * sum(map(bool, inside.values())) > len(inside)}
    # A train is also a vehicle, and a test_tube a class of ImageNet.
    splits = [name for name in below if (_SPLIT.search if name in nests else _SPLIT.fullmatch)(name)]
    if 2 * len(splits) > len(below) or len(below) == len(nests) == 1:
        merged.update(map(_printable, below) if len(below) > 1 else ())
        return _classes({file: rest for inside in below.values() for file, rest in inside.items()}, merged)
    return {file: name for name, inside in below.items() for file in inside}


def _why_left_out(path: str, size: int, also: re.Pattern[str]) -> str | None:
    if _HIDDEN.search(path):
        return "hidden"
    if not (_IMAGE.search(path) or also.search(path)):
        return "of another type"
    return None if size else "empty"


def open_image_reader(request: ReadRequest) -> FileReader:
    if request.options or request.schema is not None:
        raise ConfigurationError(
            f"{next(iter(request.options), 'source_schema')} has no effect on an imagefolder. Choose the "
            "files with a glob, and the rows in refine."
        )
    shards = [piece for piece in request.files if _SHARD.search(piece.file.name)]
    total, rows = LeftOut(), len(request.files) - len(shards)
    for one, found in request.map_tasks(_scan, group_into_tasks(shards)) if shards else ():
        total, rows = LeftOut(total.counts + one.counts, one.examples | total.examples), rows + found
    total.record(request.report)
    request.report.rows["imagefolder"] = rows
    return FileReader(_SCHEMA, _read, {piece.file: 1 for piece in request.files}, has_partitions=False)


def _scan(shards: list[Piece]) -> tuple[LeftOut, int]:
    """And the number of rows."""
    left_out = LeftOut()
    return left_out, sum(1 for shard in shards for _ in _shard_rows(shard, left_out))


def _read(piece: Piece) -> Iterator[list[pa.Array]]:
    if _SHARD.search(piece.file.name):
        rows = _shard_rows(piece, LeftOut())
    else:
        with piece.open() as stream:
            rows = iter([(str(piece.file), piece.partition["label"], stream.read())])
    for path, label, content in rows:
        # macOS stores é as e and an accent.
        name = label and unicodedata.normalize("NFC", _printable(label))
        yield pa.record_batch([[_printable(path)], [name], [content]], schema=_SCHEMA).columns


def _shard_rows(shard: Piece, left_out: LeftOut) -> Iterator[tuple[str, str | None, bytes]]:
    """A sample is a run of files with one name and different endings."""
    was_labelled: dict[str, bool] = {}
    for key, members in groupby(_members(shard, left_out), lambda member: _ENDINGS.sub("", member[0])):
        files = {f"{shard.file}/{name}": content for name, content in members}
        pictures = [path for path in files if _IMAGE.search(path)]
        others = sorted(files.keys() - pictures, key=lambda path: (path.lower().endswith(".json"), path))
        label = next(filter(None, (_parse_label(path, files[path]) for path in others)), None)
        if was_labelled.setdefault(key, bool(label)) != bool(label):
            raise DataError(
                f"In {shard.file}, the files of the sample {key!r} do not follow each other, as WebDataset "
                "needs. Pack it again with tar --sort=name."
            )
        for path in () if pictures else others:
            left_out.add("without a picture", path)
        folder = key.rpartition("/")[0].rpartition("/")[2]
        label = label or (folder if folder and not _SPLIT.fullmatch(folder) else None)
        yield from ((path, label, files[path]) for path in pictures)


def _members(shard: Piece, left_out: LeftOut) -> Iterator[tuple[str, bytes]]:
    """The pictures and labels in a tar file, as it streams by."""
    has_ended = False

    class Header(tarfile.TarInfo):
        """tarfile takes a damaged header, or a file that is cut between two members, for the end."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal has_ended
            after_end, has_ended = has_ended, False
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                has_ended = str(error) == "end of file header"
                if has_ended or (after_end and str(error) == "empty header"):
                    raise
                raise tarfile.ReadError(error) from None

    try:
        with shard.open() as stream, decompress(stream, shard.file) as content:
            buffered = io.BufferedReader(content, _FETCH_BYTES)  # type: ignore[type-var]
            # Shards that were joined with cat have zeros between them.
            with tarfile.open(fileobj=buffered, mode="r|", tarinfo=Header, ignore_zeros=True) as archive:
                for member in (one for one in archive if not one.isdir()):
                    name = member.name.removeprefix("./")
                    if reason := _why_left_out(name, member.size, _LABEL) if member.isfile() else "a link":
                        left_out.add(reason, f"{shard.file}/{name}")
                    elif file := archive.extractfile(member):
                        _check_size(f"{shard.file}/{name}", member.size)
                        yield name, file.read()
    except tarfile.TarError as error:
        raise DataError(
            f"{shard.file} is not a whole tar file ({error}). Restore it, or leave it out with a glob."
        ) from None


def _parse_label(path: str, content: bytes) -> str | None:
    try:
        label = content.decode("utf-8-sig").strip()
        if path.lower().endswith(".json"):
            fields = fields if isinstance(fields := json.loads(label), dict) else {}
            value = next((fields[key] for key in ("label", "cls", "class") if key in fields), None)
            label = "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} holds no label that can be read: {error}. Repair the shard.") from None
    if len(label) > _LONGEST_LABEL:
        raise DataError(f"{path} holds a label of over {_LONGEST_LABEL:,} characters. Repair the shard.")
    return label or None


def _check_size(path: object, size: int) -> None:
    if size > LARGEST_FILE:
        raise DataError(
            f"A picture becomes one row, so it may have {LARGEST_FILE >> 30} GiB, and {path} has {size:,} "
            "bytes. Remove it, or leave it out with a glob."
        )


def _printable(name: object) -> str:
    """A file's name need not be UTF-8."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")
