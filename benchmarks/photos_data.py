"""Made-up photos, as files, as WebDataset's tar shards, as LitData's chunks and as a prepared dataset."""

import io
import multiprocessing
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from airflow_torch.datasets.columns.images import IMAGE_SIZE_KEY, check_and_shrink
from tests.support.datasets import write_dataset

SIZE, BATCH_SIZE = 224, 64
_SHAPES = [(500, 375), (500, 375), (500, 375), (375, 500)]
_CLASSES = 100
_SHARDS = 24  # so that 2, 3, 4 or 8 workers get equally many


@dataclass(frozen=True)
class Photos:
    folder: Path

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("files/*/*.jpg"), key=lambda path: path.name)

    @property
    def tars(self) -> list[Path]:
        return sorted(self.folder.glob("*.tar"))

    @property
    def litdata(self) -> Path:
        return self.folder / "litdata"

    @property
    def prepared(self) -> str:
        return str(self.folder / (self.folder / "prepared.txt").read_text())


def label_of(path: Path | str) -> int:
    return int(Path(path).parent.name)


def write(parent: Path, count: int) -> Photos:
    """Once: a later run finds them."""
    photos = Photos(parent.resolve() / f"photos-{count}")
    if not (done := photos.folder / "prepared.txt").exists():
        shutil.rmtree(photos.folder, ignore_errors=True)
        _write_files(photos.folder / "files", count)
        files = photos.files
        shards = [files[first::_SHARDS] for first in range(_SHARDS)]
        for number, shard in enumerate(shards):
            _write_tar(photos.folder / f"{number:02}.tar", shard)
        _write_litdata(photos.litdata, files)
        uri = write_dataset(photos.folder / "workspace", {"train": list(map(_table, shards))}).uri
        done.write_text(str(Path(uri.removeprefix("file://")).relative_to(photos.folder)))
    return photos


def _write_files(folder: Path, count: int) -> None:
    """Each is a part of one scene that has detail at every scale, as a photo has."""
    random, side = np.random.default_rng(0), 2048
    scene = np.full((side, side, 3), 128.0)
    for cells, strength, colours in [(8, 40, 3), (32, 30, 3), (128, 20, 3), (512, 14, 1), (side, 9, 1)]:
        noise = random.normal(0, strength, (colours, cells, cells)).astype(np.float32)
        layers = [Image.fromarray(one).resize((side, side), Image.Resampling.BICUBIC) for one in noise]
        scene += np.stack(layers, axis=-1)
    whole = Image.fromarray(scene.clip(0, 255).astype(np.uint8))
    for number in range(count):
        width, height = _SHAPES[number % len(_SHAPES)]
        left, top = random.integers(side - 500, size=2).tolist()
        path = folder / str(number % _CLASSES) / f"{number:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        whole.crop((left, top, left + width, top + height)).save(path, quality=93)


def _write_tar(path: Path, files: list[Path]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for file in files:
            for suffix, content in ("jpg", file.read_bytes()), ("cls", b"%d" % label_of(file)):
                member = tarfile.TarInfo(f"{file.stem}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def _write_litdata(folder: Path, files: list[Path]) -> None:
    from litdata import optimize

    inputs = [{"path": bytes(file)} for file in files]  # it would copy files that are named by text
    optimize(_sample, inputs, str(folder), chunk_bytes="64MB", num_workers=1)
    multiprocessing.set_start_method("fork", force=True)  # it leaves "spawn" set


def _sample(given: dict[str, bytes]) -> dict[str, Any]:
    path = Path(given["path"].decode())
    return {"jpg": path.read_bytes(), "cls": label_of(path)}


def _table(files: list[Path]) -> pa.Table:
    """What `features.Image` and `features.Label` store."""
    image = pa.field("image", pa.binary(), metadata={IMAGE_SIZE_KEY: str(SIZE)})
    contents = [check_and_shrink(file.read_bytes(), SIZE) for file in files]
    return pa.table([contents, list(map(label_of, files))], schema=pa.schema([image, ("label", pa.int64())]))
