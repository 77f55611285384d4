"""From what a message holds to pixels, as a viewer shows them. No address is fetched, and no string opens a file."""

import base64
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pymoe.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

#: Above the 50 million of a phone's camera. Decoding takes up to 8 bytes for each.
MAX_PIXELS = 64_000_000
#: Pillow's other formats include some for which it runs programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
#: By digest, the sizes of images that have been decoded whole. Agents send all of theirs again in every turn.
_sizes: dict[str, tuple[int, int]] = {}
_MOST_SIZES = 4096


class ImageSource(NamedTuple):
    """An image that is known to decode. It stays encoded until its pixels are needed."""

    content: "bytes | Image"
    digest: str
    #: Width and height, upright.
    size: tuple[int, int]

    @property
    def url(self) -> str:
        """A data URL, of one that came as a file."""
        assert isinstance(self.content, bytes)
        return f"data:image/*;base64,{base64.b64encode(self.content).decode()}"

    def pixels(self) -> "Image":
        return _decoded(self.content, "the image")


def read_image(given: Any, where: str) -> ImageSource:
    """`given` is a data URL, a file's bytes, a `Path` or a Pillow image. `where` names it in errors."""
    pillow = _pillow()
    if isinstance(given, pillow.Image):
        with _explained(where):
            image = _upright_rgb(given, where).copy()
        return ImageSource(image, hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest(), image.size)
    content = _content(given, where)
    if not (size := _sizes.get(digest := hashlib.sha256(content).hexdigest())):
        if len(_sizes) >= _MOST_SIZES:
            _sizes.clear()
        size = _sizes[digest] = _decoded(content, where).size
    return ImageSource(content, digest, size)


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError("images need Pillow: pip install 'pymoe-runtime[images]'") from None
    return Image


def _content(given: Any, where: str) -> bytes:
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if isinstance(given, os.PathLike):
        try:
            return Path(given).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {given}: {error.strerror}") from None
    if not isinstance(given, str) or not (start := _DATA_URL.match(given)):
        raise InputError(
            f"{where} is {given!r:.40}; expected the image itself, as data:image/...;base64,... "
            "(no address is fetched, and no path opened)"
        )
    try:
        return base64.b64decode(given[start.end() :] + "==")
    except ValueError:
        raise InputError(f"{where} is not valid base64") from None


def _decoded(content: "bytes | Image", where: str) -> "Image":
    if not isinstance(content, bytes):
        return content
    _pillow().init()
    with _explained(where):
        known = [name for name in FORMATS if name in _pillow().OPEN]
        return _upright_rgb(_pillow().open(io.BytesIO(content), formats=known), where)


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """Pillow's decoders raise errors of many kinds, and warn of sizes that our own limit refuses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (InputError, MemoryError):
        raise
    except _pillow().UnidentifiedImageError:
        raise InputError(f"{where} is not an image; expected one of {', '.join(FORMATS)}") from None
    except _pillow().DecompressionBombError:
        raise InputError(f"{where} has too many pixels; the limit is {MAX_PIXELS:,}") from None
    except Exception as error:
        raise InputError(f"{where} is a damaged image: {error}") from None


def _upright_rgb(image: "Image", where: str) -> "Image":
    """Turned as its EXIF says, with white behind what is transparent."""
    from PIL import ImageCms, ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{where} has {image.width} by {image.height} pixels; the limit is {MAX_PIXELS:,} in all")
    image = ImageOps.exif_transpose(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.mode.startswith("I"):  # grey of 16 bits, which `convert` would clip
        image = _pillow().fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = _pillow().alpha_composite(_pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
