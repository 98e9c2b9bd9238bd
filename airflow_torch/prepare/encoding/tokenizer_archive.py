"""A Hugging Face tokenizer as a zip of the files that `save_pretrained` writes.

Only fetching one needs transformers. Encoding needs `tokenizers` alone, which imports far sooner.
"""

import io
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError

_BACKEND_NAME = "tokenizer.json"


def fetch_tokenizer(source: str) -> Any:
    """From the hub, a folder or a tokenizer.json. Code that comes with a tokenizer is never run."""
    transformers = _require("transformers")
    try:
        if Path(source).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=source)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub's client and the Rust parser each raise their own
        raise ConfigurationError(
            f"the tokenizer {source!r} cannot be loaded ({str(error)[:500]}). Name a model on the Hugging "
            "Face hub, or a folder on this worker that save_pretrained wrote."
        ) from None
    # From a folder with a model's config alone, transformers makes one that has only special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ConfigurationError(
            f"the tokenizer {source!r} has no {_BACKEND_NAME}, and cannot be converted to one. Choose "
            "another, or tokenize in transform and store the ids with Tokens."
        )
    return tokenizer


def archive_tokenizer(tokenizer: Any) -> bytes:
    """The same tokenizer gives the same bytes, since the entries carry no time."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        tokenizer.save_pretrained(folder)
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            entry = zipfile.ZipInfo(file.relative_to(folder).as_posix())
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()


def load_tokenizer(content: bytes) -> Any:
    """As `AutoTokenizer` gives it."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(folder)
        return _require("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_backend(content: bytes, max_length: int | None) -> Any:
    """A `tokenizers.Tokenizer` that pads nothing and cuts only at `max_length`, however it was saved."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        backend = _require("tokenizers").Tokenizer.from_buffer(archive.read(_BACKEND_NAME))
    backend.no_padding()
    backend.enable_truncation(max_length) if max_length else backend.no_truncation()
    return backend


def _require(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise ConfigurationError(
            f"features.Text needs the package {package} here ({error}). Run: pip install {package}"
        ) from None
