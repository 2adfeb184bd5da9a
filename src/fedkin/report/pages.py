"""One offline HTML file from a template."""

import base64
from typing import Any

import jinja2

from fedkin.core.text import printable
from fedkin.report.text import in_bytes


def render(template: str, **content: Any) -> bytes:
    """Fills a template, and escapes all text in it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedkin.report"),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "image": _image,
        "bytes": in_bytes,
        "score": _score,
        "printable": printable,
    }
    return environment.get_template(template).render(content).encode(errors="replace")


def _image(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
