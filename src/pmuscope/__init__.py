"""Hundreds of Linux performance counters, every millisecond, with error bars."""

import importlib

from pmuscope.errors import AccessError, EventError, FormatError, PmuscopeError

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "Counters",
    "EventError",
    "FormatError",
    "PmuscopeError",
    "Run",
    "decode_trace",
    "load",
    "measure",
    "read_samples",
]

# NumPy and Arrow take ten times longer to import than Python takes to start, so these load on first use.
_LAZY = {
    "Counters": "pmuscope.regions.counters",
    "Run": "pmuscope.run",
    "decode_trace": "pmuscope.trace.opening",
    "load": "pmuscope.loading",
    "measure": "pmuscope.regions.whole",
    "read_samples": "pmuscope.formats.perfdata.table",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pmuscope.formats.perfdata.table import read_samples
    from pmuscope.loading import load
    from pmuscope.regions.counters import Counters
    from pmuscope.regions.whole import measure
    from pmuscope.run import Run
    from pmuscope.trace.opening import decode_trace


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'pmuscope' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
