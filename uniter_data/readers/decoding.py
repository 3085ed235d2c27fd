"""A photograph's file as upright RGB pixels."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from uniter_data.errors import InputError
from uniter_data.readers.records import Broken

MAX_PIXELS = 178_956_970  # where Pillow itself refuses
MAX_JPEG_PIXELS = 500_000_000  # as a JPEG is decoded at a reduced size
OWN_RANGE = -1  # a `white_level` that suits each picture, for showing it
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "HEIF")
_FEWEST_OF_16_BITS = 1 << 14  # cameras and scanners of up to 14 bits stay below
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a colour profile may pass 1 MB
# Pillow warns of sizes that we limit, and of tags that we do not read. It names no file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


def read_photograph(
    path: Path | str, at_least: int, content: bytes | None = None, white_level: int = OWN_RANGE
) -> Image.Image | Broken:
    """Decode a photograph. A JPEG is decoded no larger than sides of `at_least` pixels need.

    Given its `content`, `path` only names it.
    """
    try:
        with open(path, "rb") if content is None else io.BytesIO(content) as file:
            return as_rgb(drafted(_opened(file), at_least), white_level)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG"
        return Broken(str(path), f"it is over the limit of {limits}")
    except Exception as error:  # each decoder has its own ways to fail
        cause = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        return Broken(str(path), f"it cannot be read as a photograph ({cause})")


def _opened(file: IO[bytes]) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):  # Image.open would hold it to the lower limit
        jpeg = JpegImagePlugin.JpegImageFile(file)
        if jpeg.width * jpeg.height > MAX_JPEG_PIXELS:
            raise Image.DecompressionBombError
        return jpeg
    Image.init()
    if start[4:8] == b"ftyp" and "HEIF" not in Image.OPEN:
        from pi_heif import register_heif_opener

        register_heif_opener()
    # Naming the formats keeps Pillow from handing a PostScript file to Ghostscript.
    return Image.open(file, "r", [name for name in _FORMATS if name in Image.OPEN])


def drafted(image: Image.Image, at_least: int) -> Image.Image:
    """Have a JPEG that is not decoded yet be decoded no larger than `at_least` pixels need."""
    image.draft("RGB", (2 * at_least, 2 * at_least))
    return image


def as_rgb(image: Image.Image, white_level: int = OWN_RANGE) -> Image.Image:
    """Convert to upright RGB. `white_level` is white where there are over 8 bits; 0 is unknown."""
    image.load()  # a TIFF turns itself here
    turn = _turn_of(image)
    if image.mode.startswith(("I", "F")):  # converting would clip these, not scale them
        image = Image.fromarray(_as_bytes(np.asarray(image), white_level))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    upright = image.convert("RGB") if turn is None else image.convert("RGB").transpose(turn)
    upright.info = {}
    return upright


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Read the EXIF orientation. Pillow's exif_transpose fails on any tag that is malformed."""
    with suppress(ValueError, TypeError, SyntaxError):
        return _TURNS.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    return None


def _as_bytes(grey: np.ndarray, white_level: int) -> np.ndarray:
    """Scale grey (h, w) of 16 or 32 bits to uint8. Its type does not say how many are used."""
    least, most = grey.min(), grey.max()
    usual = {"f": (1, 255, 65535), "i": (255, 65535), "u": (65535,)}[grey.dtype.kind]
    whites = (white_level,) if white_level > 0 else usual
    slack = 2 if grey.dtype.kind == "f" else 1.001  # filters overshoot white
    white = next((w for w in whites if most <= w * (slack if w == 1 else 1.001)), None)
    if white is None or least < 0:
        known = f"within 0 to {white_level}" if white_level > 0 else "in a usual range"
        raise ValueError(f"its values, {least:g} to {most:g}, are not {known}")
    if white_level <= 0 and white == 65535 and 0 < most < _FEWEST_OF_16_BITS:
        white = next(2**bits - 1 for bits in (8, 10, 12, 14) if most < 2**bits)
        if white_level != OWN_RANGE:
            raise InputError(
                f"its values go up to {most:g} only, so it may use fewer bits than its file has. "
                f"Run prepare-images with the value of white, as in --white_level {white}; for all "
                "16 bits it is 65535."
            )
    if grey.dtype.kind == "u":
        return (grey.astype(np.int64) * 256 // (white + 1)).clip(0, 255).astype(np.uint8)
    return (grey * (255 / white)).round().clip(0, 255).astype(np.uint8)
