"""Other loaders of photos. Each decodes with Pillow, and crops as torchvision does a Pillow image."""

import io
import math
import random
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.photos_data import BATCH_SIZE, SIZE, label_of

Store = dict[str, str]  # fsspec's options


def augmented(sample: dict[str, Any]) -> dict[str, Any]:
    """RandomResizedCrop, RandomHorizontalFlip and PILToTensor."""
    image = Image.open(io.BytesIO(sample["jpg"]))
    image = image if image.mode == "RGB" else image.convert("RGB")
    for _ in range(10):
        area, ratio = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= image.width and height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1), "label": int(sample["cls"])}


def _boto_options(store: Store) -> Store:
    return {
        "endpoint_url": store["endpoint_url"],
        "aws_access_key_id": store["key"],
        "aws_secret_access_key": store["secret"],
        "region_name": "us-east-1",
    }


def s3_client(store: Store) -> Any:
    import boto3

    return boto3.client("s3", **_boto_options(store))


class _Files(Dataset[dict[str, Any]]):
    def __init__(self, paths: list[str], store: Store | None) -> None:
        self._paths, self._store = paths, store

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self._paths[index]
        if self._store:
            content = self._client.get_object(Bucket="bucket", Key=path)["Body"].read()
        else:
            content = Path(path).read_bytes()
        return augmented({"jpg": content, "cls": label_of(path)})

    @cached_property
    def _client(self) -> Any:
        return s3_client(self._store)


def dataloader(paths: list[str], workers: int, store: Store | None = None) -> Iterable[Any]:
    return DataLoader(_Files(paths, store), BATCH_SIZE, True, num_workers=workers, persistent_workers=True)


def webdataset(shards: list[str], workers: int) -> Iterable[Any]:
    from webdataset import WebDataset

    samples = WebDataset(shards, shardshuffle=len(shards)).shuffle(1000).map(augmented)
    return DataLoader(samples, BATCH_SIZE, num_workers=workers, persistent_workers=True)


def litdata(uri: str, workers: int, store: Store | None = None, cache: str | None = None) -> Iterable[Any]:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = (
        True  # our MinIO has no TLS, and it has no option for that
    )
    options = _boto_options(store) if store else {}
    samples = StreamingDataset(uri, cache, shuffle=True, transform=augmented, storage_options=options)
    return StreamingDataLoader(samples, batch_size=BATCH_SIZE, num_workers=workers)
