"""Encoded pictures: checked and shrunk once in prepare, and decoded to squares by the loader and predict.

Pillow reads every header, and decodes what simplejpeg cannot. Both release the GIL, as torch's resize does.
"""

import io
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError

IMAGE_SIZE_KEY = b"image_size"
MAX_PIXELS = 1 << 27  # above a phone's 108 megapixels

# Pillow knows more, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
# A shorter side of over 3 times the size is stored at 2 times, which leaves a random crop its detail.
_SHRINK_ABOVE, _SHRINK_TO = 3, 2
# As torchvision's RandomResizedCrop.
_CROP_AREA, _CROP_RATIO, _CROP_TRIES = (0.08, 1.0), 4 / 3, 10

_JPEG_BLOCK = 16  # rows that are coded together
_EXIF_ORIENTATION = 0x0112
# What sets a stored picture upright: (swap the axes, then the step down the rows, and along them).
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_AS_STORED = (False, 1, 1)
# Where red, green and blue lie in a pixel's number. Shifting is faster than copying every fourth byte.
_CHANNEL_BITS = np.array([0, 8, 16], np.uint32).reshape(3, 1, 1)

_Box = tuple[int, int, int, int]  # left, top, width, height


def image_size(field: pa.Field) -> int | None:
    """The side of the square that the column is handed out as, if it holds pictures."""
    size = (field.metadata or {}).get(IMAGE_SIZE_KEY)
    return int(size) if size else None


def decode_images(
    contents: Sequence[bytes | None], size: int, seeds: Sequence[str] | None = None
) -> np.ndarray:
    """RGB as uint8 (pictures, 3, size, size): the largest square in each one's centre.

    With a seed for each picture, a random resized crop and flip that depend on nothing else.
    """
    squares = np.empty((len(contents), 3, size, size), np.uint8)
    for index, content in enumerate(contents):
        with _as_data_error():
            picture = _Picture(content, smooth_colours=seeds is None)
        if seeds is None:
            box, step = _centre(picture.width, picture.height, 1), 1
        else:
            draws = random.Random(seeds[index])
            box, step = _random_box(picture.width, picture.height, draws), -1 if draws.random() < 0.5 else 1
        with _as_data_error():
            pixels = picture.crop(box, size)
        np.right_shift(_resized(pixels[:, ::step], size), _CHANNEL_BITS, out=squares[index], casting="unsafe")
    return squares


def check_and_shrink(content: bytes | None, size: int) -> bytes:
    """What to store of a picture: itself, or a smaller JPEG. A broken or absurd one is a DataError."""
    with _as_data_error():
        picture = _Picture(content)
        whole, shorter = (0, 0, picture.width, picture.height), min(picture.width, picture.height)
        if shorter <= _SHRINK_ABOVE * size:
            picture.crop(whole, 1)
            return picture.content
        pixels = picture.crop(whole, _SHRINK_TO * size)
        pillow, scale = libraries()[0], _SHRINK_TO * size / shorter
        shape = round(picture.width * scale), round(picture.height * scale)
        small = pillow.fromarray(pixels[..., :3]).resize(shape, pillow.Resampling.BICUBIC)
        small.save(stored := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        return stored.getvalue()


@cache
def libraries() -> tuple[Any, Any, list[str]]:
    """Pillow's Image, simplejpeg, and the formats that we read."""
    try:
        import simplejpeg
        from PIL import Image
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"Images need the module {error.name!r}, which this Python lacks. Wherever they are prepared, "
            "loaded or scored, run: pip install pillow simplejpeg (the extra `images`)."
        ) from None
    Image.init()
    return Image, simplejpeg, [name for name in _FORMATS if name in Image.OPEN]


class _Picture:
    """Only its header is read until `crop`. `width` and `height` are those that a viewer shows.

    A JPEG often has its colours at half the resolution, and repeating them is faster than smoothing them.
    """

    def __init__(self, content: bytes | None, *, smooth_colours: bool = True) -> None:
        if not content:
            raise DataError("the picture is missing or empty. Drop such rows.")
        pillow, _, formats = libraries()
        self.content, self._smooth_colours = content, smooth_colours
        try:
            self._image = image = pillow.open(io.BytesIO(content), formats=formats)
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            raise _too_large("too many") from None
        except pillow.UnidentifiedImageError:
            raise DataError(
                f"it is no picture in one of the formats {', '.join(formats)}. Convert it, or drop it."
            ) from None
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(f"{image.width:,} x {image.height:,}")
        self._is_jpeg = image.format in ("JPEG", "MPO")
        if not self._is_jpeg:
            image.load()  # EXIF may follow the pixels, and Pillow turns a TIFF itself
        self._upright = _AS_STORED
        with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
            self._upright = _UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION), _AS_STORED)
        self.width, self.height = image.size[::-1] if self._upright[0] else image.size

    def crop(self, box: _Box, least: int) -> np.ndarray:
        """RGBX as (height, width, 4). A JPEG is scaled down as it is decoded, while `least` pixels remain."""
        left, top, width, height = box
        factor = next((factor for factor in (8, 4, 2) if min(width, height) >= least * factor), 1)
        pixels, covered = self._pixels(factor, top + height)
        swap, down, along = self._upright
        pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::along]
        rows = _scaled(top, height, pixels.shape[0] / covered)
        return pixels[rows, _scaled(left, width, pixels.shape[1] / self.width)]

    def _pixels(self, factor: int, bottom: int) -> tuple[np.ndarray, int]:
        """As stored, and how much of `height` they cover: at least down to `bottom`."""
        image = self._image
        width, height = (math.ceil(side / factor) for side in image.size)
        if self._is_jpeg and image.mode != "CMYK":
            decode = partial(
                libraries()[1].decode_jpeg,
                colorspace="RGBX",
                min_width=width,
                fastupsample=not self._smooth_colours,
            )
            rows = (bottom // _JPEG_BLOCK + 1) * _JPEG_BLOCK
            with suppress(ValueError):  # also for flaws that a viewer overlooks, so Pillow has the last word
                if self._upright == _AS_STORED and rows < self.height and (top := _top(self.content, rows)):
                    return decode(top, min_height=rows // factor, strict=False), rows
                return decode(self.content, min_height=height), self.height
        image.draft(None, (width, height))
        return np.asarray(_as_shown(image).convert("RGBX")), self.height


def _top(jpeg: bytes, rows: int) -> bytes | None:
    """A whole baseline JPEG with a header that claims fewer rows, so that the decoder stops after them."""
    at = 2
    while jpeg[at : at + 1] == b"\xff" and b"\xdb" <= jpeg[at + 1 : at + 2] < b"\xff":  # tables and metadata
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    if jpeg[at : at + 2] != b"\xff\xc0" or not jpeg.endswith(b"\xff\xd9"):
        return None
    return b"".join([jpeg[: at + 5], rows.to_bytes(2), memoryview(jpeg)[at + 7 :]])


def _as_shown(image: Any) -> Any:
    """In RGB, on white."""
    pillow = libraries()[0]
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = pillow.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _resized(pixels: np.ndarray, size: int) -> np.ndarray:
    """(size, size) pixels as numbers, bilinear with antialiasing. Torch is fastest on interleaved bytes."""
    import torch  # prepare does without

    whole = torch.from_numpy(pixels.view(np.uint32).copy().view(np.uint8)).unsqueeze(0).permute(0, 3, 1, 2)
    square = torch.nn.functional.interpolate(whole, (size, size), mode="bilinear", antialias=True)
    return np.ascontiguousarray(square.numpy()[0].transpose(1, 2, 0)).view("<u4")[..., 0]


def _scaled(start: int, length: int, scale: float) -> slice:
    first = int(start * scale + 0.5)
    return slice(first, max(first + 1, int((start + length) * scale + 0.5)))


def _centre(width: int, height: int, most_ratio: float) -> _Box:
    across, down = min(width, round(height * most_ratio)), min(height, round(width * most_ratio))
    return (width - across) // 2, (height - down) // 2, across, down


def _random_box(width: int, height: int, draws: random.Random) -> _Box:
    """Only by `random()`, whose sequence Python keeps the same in every release."""
    least, most = _CROP_AREA
    for _ in range(_CROP_TRIES):
        area = width * height * (least + (most - least) * draws.random())
        ratio = _CROP_RATIO ** (2 * draws.random() - 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = draws.random() * (width - across + 1), draws.random() * (height - down + 1)
            return int(left), int(top), across, down
    return _centre(width, height, _CROP_RATIO)


def _too_large(found: str) -> DataError:
    return DataError(
        f"the picture has {found} pixels, and at most {MAX_PIXELS:,} are allowed. Shrink it, or drop it."
    )


@contextmanager
def _as_data_error() -> Iterator[None]:
    """Decoders raise errors of many types for damaged bytes."""
    try:
        yield
    except (AirflowTorchError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"the picture is broken ({error}). Replace it, or drop it.") from None
