"""The table of file formats. Tells a file's format by its name and first bytes, or refuses the file."""

import re
from collections.abc import Callable
from typing import NamedTuple

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.binary import open_binary_reader
from airflow_torch.sources.compression import COMPRESSION_MAGIC, WORKBOOK_ADVICE, decompress
from airflow_torch.sources.conll import looks_like_conll, open_conll_reader
from airflow_torch.sources.delimited.reader import open_csv_reader
from airflow_torch.sources.file_reader import FileReader, ReadRequest
from airflow_torch.sources.images import open_image_reader
from airflow_torch.storage.location import Location


class FileFormat(NamedTuple):
    extensions: tuple[str, ...]
    is_text: bool = False  # it may be compressed, and its reader gets all splits at once, for one schema
    open_reader: Callable[[ReadRequest], FileReader] | None = None  # None where Spark has a part in reading


BINARY = "binaryFile"
IMAGES = "imagefolder"
FORMATS = {
    "parquet": FileFormat(("parquet", "parq", "pq")),
    "orc": FileFormat(("orc",)),
    "csv": FileFormat(("csv", "tsv", "psv"), is_text=True, open_reader=open_csv_reader),
    "json": FileFormat(("json", "jsonl", "ndjson"), is_text=True),
    "conll": FileFormat(("conll", "conllu"), is_text=True, open_reader=open_conll_reader),
    BINARY: FileFormat((), open_reader=open_binary_reader),
    IMAGES: FileFormat((), open_reader=open_image_reader),
}
COLUMNAR = ("parquet", "orc")
TEXT = tuple(name for name, one in FORMATS.items() if one.is_text)
BY_EXTENSION = {ending: name for name, one in FORMATS.items() for ending in one.extensions}
HADOOP_CODECS = (".lz4", ".snappy", ".deflate")  # only Spark unpacks these, and it goes by the name

_HEAD_BYTES = 1 << 13
_UNPACK_CHECK_BYTES = 4 << 20  # enough to refuse a file that unpacks beyond the limit before Spark starts
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|zip|zst|zstd|lz4|snappy|deflate)$")
_CONTROL = re.compile(r"[\x00\x02-\x08\x0e-\x19]")  # Hive separates by \x01
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("(\\.|[^"\\])*"\s*:|\})|\s*\[\s*\]\s*\Z')
_COLUMNAR_STARTS = {"parquet": rb"PAR1\x15", "orc": rb"(?s)ORC.*[\x00\x02-\x08]"}  # not a CSV header's ORCID
_CONVERT = "Convert it to Parquet, CSV or JSON."
_UNPACK = "Unpack it, and name the folder or a glob as the source."
_AS_BYTES = f"Pass format={BINARY!r} for a row for each file, with its bytes."
_AS_IMAGES = f"Pass format={IMAGES!r} for a row for each picture, with its class."
_WORKBOOKS = "xlsx xlsm xlsb xls ods numbers"
# What it is, its extensions, its first bytes, and the advice.
_UNSUPPORTED = (
    ("a workbook (.{})", _WORKBOOKS, None, WORKBOOK_ADVICE),
    ("an Excel workbook (.xls) or another Office file", "", rb"\xd0\xcf\x11\xe0", WORKBOOK_ADVICE),
    ("an Avro file", "avro", rb"Obj\x01", f"{_CONVERT} Or add Spark's Avro package, and pass format='avro'."),
    ("an Arrow (Feather) file", "arrow feather", rb"ARROW1\0|FEA1\0", _CONVERT),
    ("an SQLite database", "sqlite sqlite3", rb"SQLite format 3\0", _CONVERT),
    ("an HDF5 file", "h5 hdf5", rb"\x89HDF", _CONVERT),
    ("a NumPy file", "npy npz", rb"\x93NUMPY", _CONVERT),
    ("a pickle", "pkl pickle", rb"\x80[\x04\x05]\x95", _CONVERT),
    ("a SAS, SPSS, Stata or R file", "sas7bdat sav dta rds rdata", rb"\$FL2@|<stata_dta>", _CONVERT),
    (
        "XML or HTML",
        "xml html htm",
        rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|html|!doctype html)",
        f"{_CONVERT} For XML, you can also pass format='xml' and options={{'rowTag': ...}}.",
    ),
    ("a PDF", "pdf", rb"%PDF-\d", _AS_BYTES),
    (
        "an image",
        "png jpg jpeg gif bmp tif tiff webp",
        rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
        f"{_AS_IMAGES} {_AS_BYTES}",
    ),
    (
        "a tar archive",
        "tar tgz",
        rb"(?s).{257}ustar(\0|  \0)",
        f"{_UNPACK} If it is a WebDataset shard, pass format={IMAGES!r}.",
    ),
    ("packed twice", "", b"|".join(COMPRESSION_MAGIC.values()), "Unpack it once."),
    ("an xz, 7z or RAR archive", "xz lzma 7z rar", rb"\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", _UNPACK),
)


def extension(location: Location) -> str:
    """In lower case, and without that of a compression."""
    name = _COMPRESSED.sub("", location.name.lower())
    return name.rpartition(".")[2] if "." in name else ""


def normalize_format(name: str) -> str:
    """What the user's `format` stands for. One that we do not know is left to Spark."""
    plain = name.lower().removeprefix(".")
    if plain in _WORKBOOKS.split():
        raise ConfigurationError(
            f"format={name!r} is a workbook, which cannot be a source. {WORKBOOK_ADVICE}"
        )
    return {BINARY.lower(): BINARY, IMAGES: IMAGES, **BY_EXTENSION}.get(plain, name)


def detect_format(file: Location, given: str | None = None) -> str:
    """`given` is one of TEXT. It wins, unless the file is plainly no text."""
    ending = extension(file)
    named = given or BY_EXTENSION.get(ending)
    for kind, endings, _, advice in _UNSUPPORTED:
        if not given and ending in endings.split():
            raise _unsupported_error(file, kind.format(ending), advice)
    is_columnar = named in COLUMNAR and not _COMPRESSED.search(file.name.lower())
    if named and (is_columnar or file.name.endswith(HADOOP_CODECS)):
        return named  # its reader says what is wrong with it
    with file.open() as stream, decompress(stream, file) as content:
        is_compressed = content is not stream
        head = content.read(_UNPACK_CHECK_BYTES if is_compressed else _HEAD_BYTES)[:_HEAD_BYTES]
    for kind, _, magic, advice in _UNSUPPORTED:
        if magic and re.match(magic, head):
            raise _unsupported_error(file, kind, advice)
    if columnar := next((name for name, magic in _COLUMNAR_STARTS.items() if re.match(magic, head)), None):
        if is_compressed:
            raise _unsupported_error(file, f"a packed {columnar} file", "Unpack it first.")
        if given:
            raise ConfigurationError(f"{file} is a {columnar} file, not {given}. Leave format out.")
        return columnar
    return given or _text_format(file, head, named)


def _text_format(file: Location, head: bytes, named: str | None) -> str:
    """It looks only at ASCII characters, which every encoding has. Decoding is left to the reader."""
    text = head.replace(b"\0", b"").decode("ascii", errors="ignore")
    if named in (None, "csv") and _JSON_START.match(text):
        return "json"
    if named:
        return named
    is_noise = b"\0" in head and not re.search(r"[\r\n]", text)
    if is_noise or len(_CONTROL.findall(text)) > len(text) // 100 or file.name.endswith(HADOOP_CODECS):
        raise ConfigurationError(
            f"Cannot tell the format of {file}: it is not text, Parquet or ORC. {_AS_BYTES} "
            "Or name its format, or leave it out with a glob."
        )
    lines = re.split(r"\r\n|\r|\n", text)
    return "conll" if looks_like_conll(lines[:-1] if len(head) == _HEAD_BYTES else lines) else "csv"


def _unsupported_error(file: Location, kind: str, advice: str) -> ConfigurationError:
    return ConfigurationError(f"{file} is {kind}, which cannot be read as a table. {advice}")
