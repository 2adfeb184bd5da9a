import io

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedkin.data.readers.images.decoding import decode
from fedkin.data.readers.options import ReadOptions
from files import encoded, options_of, picture
from image_files import EXTRA_SAMPLES, ORIENTATION, RGB, WHITE_IS_ZERO, deep_png, tiff

RAMP = np.linspace(0, 4095, 256).round().astype(np.uint16)[None].repeat(2, 0)


def pixels(raw, size=None, **settings):
    return decode(raw, ReadOptions(**settings), size).pixels.transpose(1, 2, 0)


def by_tifffile(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def lossless_forms(grey):
    image, deep = Image.fromarray(grey), grey.astype(np.uint16) * 257
    yield from (encoded(image.convert(mode)) for mode in ("L", "LA", "RGB", "RGBA", "P"))
    yield from (encoded(image, format) for format in ("TIFF", "BMP", "GIF"))
    yield encoded(image, "WEBP", lossless=True)
    yield encoded(image, "TIFF", compression="tiff_lzw")
    yield encoded(image.convert("CMYK"), "TIFF")
    yield from (encoded(deep), encoded(deep, "TIFF"), encoded(deep.astype(">u2"), "TIFF"))
    yield encoded((grey / 255).astype(np.float32), "TIFF")
    colour, opaque = np.stack([deep] * 3, 2), np.full_like(deep, 65535)
    yield from (deep_png(colour), deep_png(np.dstack([colour, opaque])))
    yield deep_png(np.dstack([deep, opaque]))
    yield from (tiff(255 - grey, WHITE_IS_ZERO), tiff(65535 - deep, WHITE_IS_ZERO))
    yield tiff((65535 - deep).astype(">u2"), WHITE_IS_ZERO)
    yield from (tiff(colour, RGB), tiff(colour.astype(">u2"), RGB), tiff(colour / 65535, RGB))
    yield tiff(np.dstack([deep, opaque]), tags={EXTRA_SAMPLES: [2]})
    yield by_tifffile(np.stack([deep] * 3), photometric="rgb", planarconfig="separate")
    yield by_tifffile(colour, photometric="rgb", compression="lzw", predictor=True, tile=(16, 16))
    yield by_tifffile(deep, compression="zstd", bigtiff=True)


@given(st.integers(0, 99), st.integers(1, 20), st.integers(1, 20), st.sampled_from([0, None]))
def test_every_lossless_form_gives_the_same_pixels(seed, height, width, shade):
    grey = picture(seed, shade, (height, width))
    expected = np.asarray(Image.fromarray(grey).resize((7, 6), Image.Resampling.BILINEAR))
    for raw in lossless_forms(grey):
        assert np.array_equal(pixels(raw, (6, 7)), np.stack([expected] * 3, 2))


@pytest.mark.parametrize(
    "raw",
    [
        encoded(RAMP),
        encoded(RAMP, "TIFF"),
        deep_png(np.dstack([RAMP] * 3)),
        deep_png(np.dstack([RAMP, np.full_like(RAMP, 65535)])),
        tiff(np.dstack([RAMP] * 3), RGB),
        tiff(4095 - RAMP, WHITE_IS_ZERO),
        tiff(RAMP.astype(np.int16)),
    ],
    ids=["png", "tiff", "colour", "grey and alpha", "colour tiff", "white is zero", "signed"],
)
def test_a_12_bit_ramp_in_a_16_bit_file_stays_a_ramp(raw):
    assert pixels(raw)[0, :, 1].tolist() == list(range(256))


def test_bits_fixes_the_depth_of_a_dark_image():
    dark = encoded(RAMP[:, :64])
    assert pixels(dark).max() > 250
    assert pixels(dark, bits=12)[0, :, 0].tolist() == list(range(64))
    with pytest.raises(ValueError, match="outside 8 bits"):
        pixels(dark, bits=8)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("tag", "stored"),
    [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, np.rot90), (8, lambda x: np.rot90(x, -1))],
)
def test_an_orientation_tag_is_applied(format, tag, stored):
    upright, exif = picture(0, size=(3, 2)).repeat(8, 0).repeat(8, 1), Image.Exif()
    exif[0x0112] = tag
    raw = encoded(stored(upright).copy(), format, exif=exif, lossless=True, quality=100)
    assert np.array_equal(pixels(raw)[..., 0], upright)


def test_transparency_is_black():
    image = Image.fromarray(np.array([[[200, 100, 50, 255], [200, 100, 50, 0]]], np.uint8))
    assert pixels(encoded(image)).tolist() == [[[200, 100, 50], [0, 0, 0]]]


def test_a_crop_scales_the_shorter_side_and_keeps_the_centre():
    image = Image.fromarray(picture(0, size=(90, 150)))
    expected = image.resize((60, 36), Image.Resampling.BICUBIC).crop((14, 2, 46, 34))
    actual = pixels(encoded(image), (32, 32), crop=0.875, interpolation="bicubic")[..., 0]
    assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 1


def test_a_stack_is_not_taken_for_its_first_page():
    pages = [Image.fromarray(picture(seed)) for seed in range(2)]
    for raw in (
        encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:]),
        by_tifffile(np.zeros((5, 8, 8), np.uint16)),
    ):
        with pytest.raises(ValueError, match="several frames"):
            pixels(raw)


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_deep_image_is_turned_as_pillow_turns_an_ordinary_one(tag):
    colour, exif = picture(0, size=(3, 2), channels=(3,)), Image.Exif()
    exif[ORIENTATION] = tag
    expected, deep = pixels(encoded(colour, exif=exif)), colour.astype(np.uint16) * 257
    assert np.array_equal(pixels(tiff(deep, RGB, {ORIENTATION: [tag]})), expected)
    assert np.array_equal(pixels(deep_png(deep, eXIf=exif.tobytes()[6:])), expected)


def test_a_deep_image_is_black_where_it_is_transparent():
    half = np.array([[[51400, 25700, 0, 65535], [51400, 25700, 0, 32896]]], np.uint16)
    premultiplied = np.array([[[51400, 25700, 0, 65535], [25700, 12850, 0, 32896]]], np.uint16)
    for raw in (
        deep_png(half),
        tiff(half, RGB, {EXTRA_SAMPLES: [2]}),
        tiff(premultiplied, RGB, {EXTRA_SAMPLES: [1]}),
    ):
        assert pixels(raw).tolist() == [[[200, 100, 0], [100, 50, 0]]]
    keyed = deep_png(np.array([[257, 514]]), tRNS=(257).to_bytes(2))
    assert pixels(keyed)[0, :, 0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("values", "expected", "change"),
    [
        (np.array([-1000, 0, 40, 1000], "<i2"), [0, 128, 133, 255], "negative"),
        (np.array([-1000, 0, 40, 1000], ">i2"), [0, 128, 133, 255], "negative"),
        (np.array([-128, -1, 0, 127], "i1"), [0, 127, 128, 255], "negative"),
        (np.array([-25, -20, -5, 0], "f4"), [0, 51, 204, 255], "negative"),
        (np.array([0, 200_000, 800_000, 10**6], "u4"), [0, 51, 204, 255], "over 16 bits"),
        (np.array([np.nan, 0.2, 0.8, 1], "f4"), [0, 51, 204, 255], "missing"),
    ],
)
def test_values_that_no_depth_holds_keep_their_order_and_are_announced(values, expected, change):
    decoded = decode(tiff(values[None]), ReadOptions(), None)
    assert decoded.pixels[0, 0].tolist() == expected
    assert change in decoded.changes[0]


def test_the_value_that_gdal_declares_as_no_data_is_black():
    raw = by_tifffile(np.array([[-9999, 0.2, 1]], "f4"), extratags=[(42113, "s", 0, "-9999")])
    assert pixels(raw)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("tags", [{}, {EXTRA_SAMPLES: [0]}])
def test_a_fourth_band_is_opacity_only_where_the_file_says_so(tags):
    values = np.array([[[200, 150, 100, 20]]], np.uint8)
    decoded = decode(tiff(values, RGB, tags), ReadOptions(), None)
    assert decoded.pixels.ravel().tolist() == [200, 150, 100]
    assert "their 4 bands" in decoded.changes[0]
    assert pixels(tiff(values, RGB, tags), bands=[4, 1, 2]).tolist() == [[[20, 200, 150]]]
    assert pixels(tiff(values, RGB, {EXTRA_SAMPLES: [2]})).tolist() == [[[16, 12, 8]]]


def test_of_many_bands_the_user_chooses_one_or_three():
    values = np.arange(1, 14, dtype=np.uint16).reshape(1, 1, 13) * 2570
    planes = by_tifffile(values.T, photometric="minisblack", planarconfig="separate")
    for raw in (tiff(values, tags={EXTRA_SAMPLES: [0] * 12}), planes):
        with pytest.raises(ValueError, match=r"it has 13 bands.*data\.bands"):
            pixels(raw)
        assert pixels(raw, bands=[4, 3, 2]).tolist() == [[[40, 30, 20]]]
        assert pixels(raw, bands=8).tolist() == [[[80, 80, 80]]]
        with pytest.raises(ValueError, match="band 14 of its 13"):
            pixels(raw, bands=14)


@pytest.mark.parametrize("raw", [deep_png(np.dstack([RAMP] * 3)), tiff(RAMP)], ids=["png", "tiff"])
def test_a_deep_image_that_is_cut_off_is_not_read(raw):
    for length in (10, 30, len(raw) // 2):
        with pytest.raises(ValueError):
            pixels(raw[:length])


DEEP = np.array([[0, 1000, 2000, 4095]], np.uint16)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (tiff(DEEP, WHITE_IS_ZERO), [0, 62, 125, 255]),
        (deep_png(np.dstack([DEEP] * 3)), [0, 62, 125, 255]),
        (deep_png(np.dstack([DEEP, np.full_like(DEEP, 65535)])), [0, 3, 7, 15]),
        (deep_png(DEEP, tRNS=(1000).to_bytes(2)), [0, 62, 125, 255]),
        (tiff(np.array([[[200, 150, 100, 20]]], np.uint8), RGB), [16]),
        (tiff(np.array([[-1, 1]], np.int16)), None),
        (tiff(np.array([[np.nan, 1]], np.float32)), None),
        (tiff(np.dstack([DEEP] * 3), tags={EXTRA_SAMPLES: [0, 0]}), None),
    ],
    ids=range(8),
)
def test_a_run_of_format_1_reads_images_as_version_0_1_did(raw, expected):
    """The expected values are what that version gave. None is for a file that it skipped."""
    try:
        actual = decode(raw, options_of(1), None).pixels[0, 0].tolist()
    except ValueError:
        actual = None
    assert actual == expected
