"""Template rendering for the HTML pages. Every interpolated value is escaped."""

import base64
from typing import Any

import jinja2


def render_template(template_name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("tfcl.reporting", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template_name).render(**values)


def encode_data_url(image: bytes, media_subtype: str = "png") -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(image).decode()}"
