"""Plain-text building blocks. They are written out here because rich needs a millisecond per table row."""

import math
import re
from collections.abc import Sequence

import numpy as np

from pmuscope.recording.slices import Floats

_BARS = "▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Text with control characters spelt out, so that a name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_table(headers: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> str:
    """Aligned columns; those named in `right` to the right. A column that is empty throughout is left out."""
    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    columns = []
    for index, header in enumerate(headers):
        if width := max((len(row[index]) for row in cells), default=0):
            pad = str.rjust if header in right else str.ljust
            width = max(width, len(header))
            columns.append([pad(text, width) for text in (header, *(row[index] for row in cells))])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:,.0f}" if abs(value) >= 1000 or value == round(value) else f"{value:.4g}"


def sparkline(values: Floats, width: int) -> str:
    """The mean of each of up to `width` stretches, from zero to the highest. Unknown stretches are blank."""
    known = np.isfinite(values)
    if not known.any():
        return ""
    edges = np.arange(min(width, len(values))) * len(values) // min(width, len(values))
    counts = np.add.reduceat(known, edges, dtype=int)
    means = np.add.reduceat(np.where(known, values, 0), edges) / np.maximum(counts, 1)
    heights = (
        np.ceil(means / (means.max() or 1) * (len(_BARS) - 1) - 1e-6).clip(0, len(_BARS) - 1).astype(int)
    )
    return "".join(
        _BARS[height] if count else " "
        for height, count in zip(heights.tolist(), counts.tolist(), strict=True)
    )
