import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from airflow_torch.datasets.columns import images
from airflow_torch.datasets.columns.images import check_and_shrink, decode_images
from airflow_torch.errors import DataError


def photo(width=120, height=90):
    colours = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(stream := io.BytesIO(), kind, **{"quality": 95, **options})
    return stream.getvalue()


def distance(content, shown, size=30):
    expected = ImageOps.fit(shown.convert("RGB"), (size, size), Image.Resampling.BILINEAR)
    [found] = decode_images([content], size)
    return np.abs(found.transpose(1, 2, 0) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "L", "P", "1", "RGBA", "LA")]
    + [(kind, "RGB") for kind in ("WEBP", "BMP", "TIFF")],
)
def test_the_centre_is_what_a_viewer_shows(kind, mode):
    image = photo().convert(mode)
    assert distance(tiff(image) if kind == "TIFF" else encoded(image, kind), image) < 4


def tiff(image, **options):
    image.save(stream := io.BytesIO(), "TIFF", **options)
    return stream.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it_upright_also_when_it_is_shrunk(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = photo(400, 240)
    content = tiff(image, exif=exif) if kind == "TIFF" else encoded(image, kind, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(image, "PNG", exif=exif))))
    assert distance(content, shown) < 3
    assert distance(check_and_shrink(content, 30), shown) < 3


def test_what_is_transparent_is_white_and_16_bits_are_scaled():
    clear = encoded(Image.new("RGBA", (9, 9), (255, 0, 0, 0)), "PNG")
    palette = encoded(Image.new("P", (9, 9), 0), "PNG", transparency=0)
    grey = encoded(Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), "PNG")
    assert [set(one.ravel()) for one in decode_images([clear, palette, grey], 4)] == [{255}, {255}, {128}]


def test_fine_stripes_do_not_alias():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (110, 55)))
    assert decode_images([encoded(stripes, "PNG")], 32).std() < 10


def test_only_a_far_larger_picture_is_shrunk():
    content = encoded(photo(400, 300))
    assert check_and_shrink(content, 100) == content
    assert Image.open(io.BytesIO(check_and_shrink(content, 30))).size == (80, 60)


def test_a_random_crop_follows_its_seed_and_half_are_flipped():
    ramp = encoded(Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (150, 1))))
    seeds = list(map(str, range(200)))
    crops = decode_images([ramp] * 200, 16, seeds)
    assert (crops[7] == decode_images([ramp], 16, ["7"])[0]).all()
    spans = crops[:, 0, 0, -1].astype(int) - crops[:, 0, 0, 0]
    assert 70 < (spans < 0).sum() < 130
    assert np.abs(spans).min() < 60 < 160 < np.abs(spans).max()


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}]
)
@pytest.mark.parametrize("size", [8, 100])
def test_stopping_below_the_crop_changes_no_pixel(monkeypatch, options, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 160, 3), np.uint8))
    contents, seeds = [encoded(noise, **options)] * 20, list(map(str, range(20)))
    early = decode_images(contents, size, seeds), decode_images(contents[:1], size)
    assert (images._top(contents[0], 16) is None) == ("progressive" in options)
    monkeypatch.setattr(images, "_top", lambda *_: None)
    assert (early[0] == decode_images(contents, size, seeds)).all()
    assert (early[1] == decode_images(contents[:1], size)).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 20), st.none() | st.text(max_size=3))
def test_any_shape_gives_a_square(width, height, size, seed):
    content = check_and_shrink(encoded(Image.new("RGB", (width, height), (200, 100, 50))), size)
    squares = decode_images([content], size, None if seed is None else [seed])
    assert squares.shape == (1, 3, size, size)
    assert np.abs(squares.transpose(0, 2, 3, 1) - np.array([200, 100, 50])).max() < 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "missing"),
        (b"", "missing"),
        (b"<html>", "no picture"),
        (encoded(photo())[:-900], "broken"),
        (encoded(photo(), "PNG")[:-900], "broken"),
    ],
    ids=["null", "empty", "html", "cut JPEG", "cut PNG"],
)
def test_a_broken_picture_is_a_data_error(content, message):
    for call in lambda: check_and_shrink(content, 64), lambda: decode_images([content], 64):
        with pytest.raises(DataError, match=message):
            call()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_absurd_size_is_refused_by_its_header(side):
    small = encoded(photo(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(DataError, match="at most 134,217,728"):
        check_and_shrink(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], 64)


def test_prepare_s_part_needs_no_torch():
    code = (
        "import sys; from airflow_torch.datasets.columns.images import check_and_shrink;"
        "check_and_shrink(sys.stdin.buffer.read(), 8); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], input=encoded(photo()), check=True)
