"""HTML pages, with all text escaped and no local folder named, and their pictures and charts."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from uniter.outputs import staged_text
from uniter.privacy import without_folders
from uniter.terminal import printable


def write_page(file: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader("uniter.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(without_folders(value)) if type(value) is str else value,
    )
    with staged_text(file) as page:
        page.write(environment.get_template(template).render(values))


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail_url(picture: Image.Image, side: int) -> str:
    picture.thumbnail((side, side))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return data_url("jpeg", buffer.getvalue())


def box_percentages(norm_bb: np.ndarray) -> list[list[float]]:
    """(n, 6) → left, top, width and height, for a style attribute."""
    boxes = np.nan_to_num(norm_bb[:, :4].astype(float)).clip(0, 1)
    boxes[:, 2:] -= boxes[:, :2]
    return (100 * boxes).round(1).tolist()
