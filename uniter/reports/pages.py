"""Rendering templates, with all text escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from uniter.terminal import printable
from uniter_data.storage.staging import staged_file

REPORT = "report.html"


def write_page(folder: Path, template: str, **values: Any) -> None:
    write_page_as(folder / REPORT, template, values)


def write_page_as(file: Path, template: str, values: dict[str, Any]) -> None:
    environment = Environment(
        loader=PackageLoader("uniter.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    with staged_file(file) as path:
        path.write_text(environment.get_template(template).render(values), encoding="utf-8")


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
