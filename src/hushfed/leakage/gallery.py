"""The private page: originals beside their reconstructions."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from hushfed.data.clients import Array
from hushfed.data.scaling import centre_and_radius
from hushfed.leakage.priors import Kind
from hushfed.leakage.scoring import Likeness
from hushfed.report import audit_wording
from hushfed.report.rendering import render
from hushfed.runs.audit_record import PriorName, Setting
from hushfed.spec.schema import Encoding, Spec

SHOWN = {"table": 2, "signal": 8, "image": 8}
MOST_CHANNELS = 4
MOST_COLUMNS = 60


@dataclass(frozen=True)
class Exhibit:
    setting: Setting
    originals: Tensor
    guesses: Mapping[PriorName, Likeness]


def private_page(spec: Spec, kind: Kind, exhibits: Sequence[Exhibit]) -> str:
    encoding, shown = spec.data.encoding or Encoding(), []
    columns: list[str] = []

    def draw(row: Tensor, original: Tensor) -> object:
        values, true = np.nan_to_num(row.double().numpy()), original.double().numpy()
        if kind != "table":
            return _picture(values, true) if kind == "image" else _plot(values, true)
        cells = _cells(values.ravel(), encoding)
        columns[:] = list(cells)[:MOST_COLUMNS]
        return [cells[column] for column in columns]

    for exhibit in exhibits:
        originals = exhibit.originals[: SHOWN[kind]]
        lines = {"original": [(draw(row, row), "") for row in originals]}
        for prior, guess in exhibit.guesses.items():
            pairs = zip(guess.matched, originals, guess.correlations.tolist(), strict=False)
            lines[audit_wording.PRIORS[prior]] = [(draw(g, o), f"{c:.2f}") for g, o, c in pairs]
        noise = "with the spec's noise" if exhibit.setting.noise else "without noise"
        title = f"{audit_wording.setting(exhibit.setting)}, {noise}".capitalize()
        shown.append({"title": title, "lines": lines})
    return render("audit_private.html", spec=spec, exhibits=shown, columns=columns)


def _picture(values: Array, true: Array) -> Markup:
    shades = ((values - true.min()) / (np.ptp(true) or 1)).clip(0, 1)
    if shades.ndim == 3:
        shades = np.moveaxis(shades, int(np.argmin(shades.shape)), 2)
        shades = shades[..., :3] if shades.shape[2] >= 3 else shades[..., 0]
    Image.fromarray((255 * shades).round().astype(np.uint8)).save(png := io.BytesIO(), "png")
    encoded = base64.b64encode(png.getvalue()).decode()
    return Markup('<img alt="" src="data:image/png;base64,{}">').format(encoded)


def _plot(values: Array, true: Array) -> Markup:
    """The guess over its original, on the original's scale, with a quarter to spare each way."""
    length, lines = true.shape[-1], Markup()
    for style, series in (("true", true), ("guess", values)):
        heights = 125 - 100 * (series - true.min()) / (np.ptp(true) or 1)
        for channel in heights.clip(-999, 999).reshape(-1, length)[:MOST_CHANNELS]:
            points = " ".join(f"{i},{height:.0f}" for i, height in enumerate(channel))
            lines += Markup('<polyline class="{}" points="{}"/>').format(style, points)
    frame = Markup('<svg viewBox="0 0 {} 150" preserveAspectRatio="none">{}</svg>')
    return frame.format(max(length - 1, 1), lines)


def _cells(values: Array, encoding: Encoding) -> dict[str, str]:
    """A row in the table's own units and words."""
    if not (encoding.ranges or encoding.categories):
        return {f"x[{i}]": f"{value:.3g}" for i, value in enumerate(values)}
    cells, rest = {}, iter(values.tolist())
    for column, bounds in encoding.ranges.items():
        centre, radius = centre_and_radius(bounds)
        digits = 3 - math.floor(math.log10(radius))
        cells[column] = f"{round(next(rest) * radius + centre, digits) + 0:.10g}"
    cells |= {column: "missing" for column in encoding.optional if next(rest) > 0.5}
    for column, listed in encoding.categories.items():
        marks = [next(rest) for _ in listed]
        cells[column] = str(listed[np.argmax(marks)]) if max(marks, default=0) > 0.01 else "missing"
    return cells
