"""Image files as people save and send them."""

import base64
import cProfile
import random
import struct
import zlib
from urllib.parse import quote, quote_from_bytes

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from steadylm.multimodal.decoding import decode_image
from steadylm.multimodal.files import ImageError, image_file
from tests.support.image_files import base64_of, data_url, noise, png, saved

MAX_PIXELS = 10_000
COLORS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [250, 250, 40]]], np.uint8)
PICTURE = Image.fromarray(COLORS).resize((64, 32), Image.Resampling.NEAREST)
GREY = PICTURE.convert("L")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def pixels_of(data):
    image = decode_image(data, MAX_PIXELS)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_shows(data, picture):
    """Lossy formats blur the edges between colors, so this compares the mean."""
    assert np.abs(pixels_of(data) - np.asarray(picture.convert("RGB"))).mean() < 4


SAVED_FILES = {
    **{kind: (saved(PICTURE, kind, quality=95), PICTURE) for kind in FORMATS},
    "progressive JPEG": (saved(PICTURE, "JPEG", quality=95, progressive=True), PICTURE),
    "JPEG with a trailer": (saved(PICTURE, "JPEG", quality=95) + b"a phone's video", PICTURE),
    "CMYK JPEG": (saved(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE),
    "grey JPEG": (saved(GREY, "JPEG", quality=95), GREY),
    "grey PNG": (saved(GREY), GREY),
    "16-bit grey PNG": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "1-bit PNG": (saved(GREY.convert("1")), GREY.convert("1")),
    "palette PNG": (saved(PICTURE.quantize(4)), PICTURE),
    "opaque RGBA PNG": (saved(PICTURE.convert("RGBA")), PICTURE),
    "damaged EXIF": (saved(PICTURE, "JPEG", quality=95, exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xffrubbish"), PICTURE),
    **{
        f"animated {kind}": (saved(PICTURE, kind, save_all=True, append_images=[noise(64, 32)], quality=95), PICTURE)
        for kind in ("GIF", "PNG", "WEBP", "MPO")
    },
}


@pytest.mark.parametrize("name", SAVED_FILES)
def test_a_file_gives_the_picture_that_a_viewer_shows(name):
    assert_shows(*SAVED_FILES[name])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright_by_its_exif_orientation(kind, orientation):
    stored = PICTURE.copy()
    exif = stored.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_shows(saved(PICTURE, kind, exif=exif, quality=95), ImageOps.exif_transpose(stored))


def test_transparency_is_shown_over_white():
    """Screenshots and logos store black under their transparent pixels, and often have black text."""
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]], np.uint8))
    for data in (saved(rgba), saved(rgba.convert("LA")), saved(rgba, "WEBP", lossless=True)):
        assert pixels_of(data).tolist() == [[[255] * 3, [127] * 3, [0] * 3]]
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 9, 9, 9])
    palette.putpixel((1, 0), 1)
    deep = Image.fromarray(np.array([[5, 9 * 257]], np.uint16))
    keyed = [(palette, "PNG", 0), (palette, "GIF", 0), (palette.convert("RGB"), "PNG", (0, 0, 0)), (deep, "PNG", 5)]
    for image, kind, key in keyed:
        assert pixels_of(saved(image, kind, transparency=key)).tolist() == [[[255] * 3, [9] * 3]]


def test_too_many_pixels_are_refused_from_the_header_alone():
    header = b"IHDR" + struct.pack(">IIBBBBB", 100_000, 90_000, 8, 2, 0, 0, 0)
    data = png(1, 1)
    claimed = data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]
    with pytest.raises(ImageError, match=r"has 100000 by 90000 pixels; the limit is 10000 in all \(max_image_pixels\)"):
        decode_image(claimed, MAX_PIXELS)
    for kind in FORMATS:
        assert decode_image(saved(noise(100, 100), kind), MAX_PIXELS).size == (100, 100)
        with pytest.raises(ImageError, match="max_image_pixels"):
            decode_image(saved(noise(101, 100), kind), MAX_PIXELS)


@pytest.mark.parametrize("data", [b"", b"<svg/>", b"%PDF-1.7", saved(PICTURE, "BMP"), saved(PICTURE, "TIFF")], ids=len)
def test_other_formats_are_refused(data):
    with pytest.raises(ImageError, match="is not a PNG, JPEG, WebP or GIF file"):
        decode_image(data, MAX_PIXELS)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_refused(kind):
    data = saved(noise(60, 40), kind)
    for length in range(1, len(data) - 20, 37):
        with pytest.raises(ImageError, match="damaged"):
            decode_image(data[:length], MAX_PIXELS)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_changed_byte_gives_a_picture_or_a_refusal(kind):
    """Only PNG has checksums, so only it is always refused."""
    data, rng = saved(noise(24, 16), kind), random.Random(0)
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.randrange(len(data) - 12)] ^= 1 << rng.randrange(8)
        try:
            decode_image(bytes(changed), MAX_PIXELS)
        except ImageError:
            continue
        assert kind != "PNG"


FILE = png(9, 9) + b"\0\0"
SENT_FORMS = {
    "the file": FILE,
    "base64": base64_of(FILE),
    "data URL": data_url(FILE),
    "wrong media type": data_url(FILE, "image/jpeg"),
    "no media type": data_url(FILE, ""),
    "parameters": data_url(FILE, "application/octet-stream;charset=utf-8"),
    "capitals and spaces": f" DATA:image/PNG;BASE64, {base64_of(FILE)}\n",
    "line breaks": "data:image/png;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
    "no padding": data_url(FILE).rstrip("="),
    "URL-safe alphabet": "data:image/png;base64," + base64.urlsafe_b64encode(FILE).decode(),
    "escaped base64": "data:image/png;base64," + quote(base64_of(FILE), safe=""),
    "escaped bytes": "data:image/png," + quote_from_bytes(FILE),
    "base64 that is not declared": "data:image/png," + base64_of(FILE),
}


@pytest.mark.parametrize("name", SENT_FORMS)
def test_a_file_is_read_from_each_form_in_which_it_is_sent(name):
    item = SENT_FORMS[name]
    assert image_file(item if isinstance(item, bytes) else item.encode()) == FILE


def test_only_the_escapes_of_a_url_are_decoded():
    unescaped = bytes(range(256)).replace(b"%", b"") + rb"\x41\n\\"
    assert image_file(b"data:image/png," + unescaped + b"%5c%2541") == unescaped + rb"\%41"


@pytest.mark.parametrize(("header", "size"), [(b"data:image/png;base64,", 3000), (b"data:image/png,%00", 4001)])
def test_an_escape_costs_no_python_call(header, size):
    """The gateway decodes on its event loop. Calls are counted, because a test of the time would be flaky."""
    with cProfile.Profile() as profile:
        file = image_file(header + b"%2F" * 4000)
    assert len(file) == size
    assert sum(entry.callcount for entry in profile.getstats()) < 1000


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_is_never_taken_for_base64(kind):
    assert image_file(data := saved(PICTURE, kind)) == data


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        (f"data:image/png;base64,{base64.b64encode(FILE)}", 'not valid base64, as it has the character "\'"'),
        ("data:image/png;base64,AAAAA", "not valid base64, as it is cut short"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64", "without a comma"),
        ("data:image/png;base64,AAA%2", "has a % that does not begin an escape"),
        ("data:image/png,%89PNG%zz", "has a % that does not begin an escape"),
        ("/etc/cat.png", "has the character '.'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_form_that_cannot_be_read_is_refused_with_the_cause(item, problem):
    with pytest.raises(ImageError, match=problem):
        image_file(item.encode())
