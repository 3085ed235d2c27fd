"""Rendering templates, with all text escaped."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from uniter.terminal import printable
from uniter_data.storage.staging import staged_file

REPORT = "report.html"


def write_page(folder: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader("uniter.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    with staged_file(folder / REPORT) as path:
        path.write_text(environment.get_template(template).render(values), encoding="utf-8")


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
