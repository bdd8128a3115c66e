"""Fills a template of this package. Every value is escaped, unless it is `Markup`."""

import jinja2
from markupsafe import Markup

from hushfed.privacy.statement import rounded_up
from hushfed.report import wording
from hushfed.runs.folder import FORMAT


def render(template: str, **values: object) -> Markup:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hushfed.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = {"format": FORMAT, "wording": wording, "rounded_up": rounded_up}
    return Markup(environment.get_template(template).render(shared | values))
