"""Photographs as cameras, phones and scanners save them. Each shows the same drawing."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.prepare.support import CASES, advice, write
from tests.support import launch, read_json
from uniter_data.readers.decoding import read_photograph

pytestmark = pytest.mark.slow

PLAIN = Image.open(CASES / "photographs/plain.png").convert("RGB")
ORIENTATION, X_RESOLUTION = 0x0112, 0x011A


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def assert_is_the_drawing(content):
    found = read_photograph("a photograph", 224, content, white_level=0)
    assert isinstance(found, Image.Image), found
    assert found.width * PLAIN.height == pytest.approx(found.height * PLAIN.width, rel=0.01)
    assert np.abs(np.asarray(found.resize(PLAIN.size), float) - np.asarray(PLAIN)).mean() < 3


def test_a_phones_heic():
    assert_is_the_drawing((CASES / "photographs/phone.HEIC").read_bytes())


def test_a_png_with_a_large_colour_profile():
    assert_is_the_drawing(saved(PLAIN, "PNG", icc_profile=bytes(1_500_000)))


def test_a_jpeg_of_200_megapixels():
    assert_is_the_drawing(saved(PLAIN.resize((16_320, 12_240), Image.Resampling.NEAREST), "JPEG"))


def test_a_turned_jpeg_with_a_tag_of_the_wrong_type():
    exif = Image.Exif()
    exif[ORIENTATION], exif[X_RESOLUTION] = 6, 72
    content = saved(PLAIN.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)
    as_rational, as_text = b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02"
    assert as_rational in content
    assert_is_the_drawing(content.replace(as_rational, as_text))


def test_a_cut_exif_block_prints_nothing(tmp_path):
    exif = Image.Exif()
    exif[0x010F], exif[0x0110] = "a maker of cameras", "one of its models"
    write(tmp_path / "a.jpg", content := saved(PLAIN, "JPEG", exif=exif.tobytes()[:30], quality=95))
    with pytest.warns(UserWarning):  # which pytest lets through
        assert_is_the_drawing(content)
    program = (
        "import sys; from uniter_data.readers.decoding import *; read_photograph(sys.argv[1], 9)"
    )
    assert launch("python", 1, "-c", program, tmp_path / "a.jpg").stderr == ""


def test_twelve_bits_need_their_white_level(preparing, tmp_path):
    grey = np.asarray(PLAIN.convert("L"))
    write(tmp_path / "eight/a.png", saved(Image.fromarray(grey), "PNG"))
    write(tmp_path / "twelve/a.png", saved(Image.fromarray(grey.astype(np.uint16) * 16), "PNG"))
    expected = preparing.images(tmp_path / "eight")["a.npz"]["features"]
    flag = advice(preparing.images_refused(tmp_path / "twelve"), "--white_level")
    assert flag == ["--white_level", "4095"]
    found = preparing.images(tmp_path / "twelve", *flag)["a.npz"]["features"]
    np.testing.assert_array_equal(found, expected)
    assert read_json(preparing.img_db / "meta.json")["extractor"]["white_level"] == 4095
