"""The libraries that turn an image file into pixel arrays. The towers' arithmetic is steadylm's own, and theirs is not.

| Step | Library | Arithmetic |
|---|---|---|
| Decoding PNG and GIF | Pillow | Lossless |
| Decoding JPEG and WebP | libjpeg-turbo and libwebp, in Pillow | Integers |
| Resizing | Pillow | Integers. The weights are computed in float64, and rounded to 22 bits. |
| Choosing the size, and normalizing | transformers | Only `+ - * /` and `sqrt` |

None of them promises the same pixels in its next version. So the versions are part of a server's fingerprint.
"""

from importlib import metadata

from PIL import features


def image_library_versions() -> dict[str, str]:
    """Pillow may be built against the system's codecs, so its own version does not tell theirs."""
    turbo = features.version("libjpeg_turbo")
    return {
        "pillow": metadata.version("pillow"),
        "libjpeg": f"turbo {turbo}" if turbo else str(features.version("jpg")),
        "libwebp": str(features.version("webp")),
        "transformers": metadata.version("transformers"),
    }
