"""Durations as people write them, in integer nanoseconds."""

import re

from pmuscope.errors import PmuscopeError

US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000

_UNITS = {"ns": 1, "us": US, "µs": US, "μs": US, "ms": MS, "s": SECOND}
_UNITS |= {"m": 60 * SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
_LONGEST_NS = 365 * 24 * _UNITS["h"]


def parse_duration(text: str | float, bare_unit: str = "ms", *, allow_zero: bool = False) -> int:
    """Turn "250us" or "1.5 s" into nanoseconds. A bare number is in `bare_unit`."""
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\D*)", str(text).strip().lower())
    if not match or (match[2] or bare_unit) not in _UNITS:
        raise PmuscopeError(
            f"{text!r} is not a duration. Write a number and a unit: 250us, 1ms, 0.5s or 2min."
        )
    ns = float(match[1]) * _UNITS[match[2] or bare_unit]
    if ns > _LONGEST_NS or (ns < 1 and not allow_zero):
        raise PmuscopeError(f"The duration {text!r} is out of range. Give one between 1ns and a year.")
    return round(ns)


def format_duration(ns: float) -> str:
    """Three significant digits in the largest unit that fits: "250 µs", "1.5 s"."""
    unit = next((unit for unit in ("s", "ms", "µs") if ns >= _UNITS[unit] * 0.9995), "ns")
    value = ns / _UNITS[unit]
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
