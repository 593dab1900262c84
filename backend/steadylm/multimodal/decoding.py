"""Decodes an image file to the upright, opaque RGB picture that a viewer would show."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from steadylm.multimodal.files import NOT_AN_IMAGE, ImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow's other decoders never see a client's bytes."""
_BACKGROUND = "white"
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on some cameras' odd ones."""

Image.MAX_IMAGE_PIXELS = None  # `max_image_pixels` takes the place of Pillow's own limit
warnings.filterwarnings("ignore", module=r"PIL\.")  # on damaged metadata, which viewers pass over too


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """The size is checked from the file's header, before any pixel is decoded. An animation gives its first frame."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as header:
            if header.width * header.height > max_pixels:
                size = f"{header.width} by {header.height} pixels"
                raise ImageError(f"has {size}; the limit is {max_pixels} in all (max_image_pixels)")
            header.verify()  # a PNG's checksums, which loading does not check
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        image.load()
        transpose = _TO_UPRIGHT.get(_orientation(image))
        rgb = _to_rgb(image)
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise ImageError(f"{NOT_AN_IMAGE}, or its header is damaged") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"is damaged or cut short ({str(error)[:100] or type(error).__name__})") from None
    return rgb if transpose is None else rgb.transpose(transpose)


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture with damaged EXIF data as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _grey_to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    flattened = Image.new("RGB", image.size, _BACKGROUND)
    flattened.paste(foreground, mask=foreground)
    return flattened


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey clips at 255, which makes nearly every picture white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent_level := image.info.get("transparency")) is not None:
        grey[levels == transparent_level] = 255
    return Image.fromarray(grey)
