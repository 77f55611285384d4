"""Images come out as a viewer shows them, and nothing but the message itself is read."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from seeing_models import data_url, picture

import pymoe
from pymoe.vision.images import read_image

PLAIN = picture(30, 20)


def shown(given):
    return np.asarray(read_image(given, "it").pixels(), int)


@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, Image.ROTATE_180), (6, Image.ROTATE_90), (2, Image.FLIP_LEFT_RIGHT)]
)
def test_exif_turns_an_image_upright(orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    np.testing.assert_array_equal(shown(data_url(PLAIN.transpose(stored), exif=exif)), PLAIN)


def test_what_is_transparent_is_white():
    (see_through := PLAIN.convert("RGBA")).putalpha(0)
    assert (shown(data_url(see_through)) == 255).all()
    assert (shown(data_url(Image.new("P", (4, 4)), "GIF", transparency=0)) == 255).all()


def test_grey_and_cmyk():
    grey = np.asarray(PLAIN.convert("L"))
    for image in Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(shown(data_url(image)), grey[..., None].repeat(3, 2))
    assert abs(shown(data_url(PLAIN.convert("CMYK"), "JPEG", quality=100)) - np.asarray(PLAIN)).max() < 6


def test_a_path_bytes_and_a_pillow_image_are_the_same(tmp_path):
    PLAIN.save(path := tmp_path / "i.png")
    for each in path, path.read_bytes(), PLAIN:
        np.testing.assert_array_equal(shown(each), PLAIN)
    for text in str(path), path.as_uri(), "http://localhost:9/i.png":
        with pytest.raises(pymoe.InputError, match="no address is fetched"):
            shown(text)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = base64.b64decode(data_url(PLAIN).partition(",")[2])
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(pymoe.InputError, match="the limit is 64,000,000"):
        shown(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF"]), st.integers(0, 400), st.binary(max_size=3), st.booleans()
)
def test_a_damaged_image_is_shown_or_refused(format, place, damage, is_cut):
    content = base64.b64decode(data_url(PLAIN, format).partition(",")[2])
    try:
        assert shown(content[:place] + damage + (b"" if is_cut else content[place + len(damage) :])).shape[2] == 3
    except pymoe.InputError as error:
        assert str(error).startswith("it ")
