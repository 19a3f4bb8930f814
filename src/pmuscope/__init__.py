"""Hundreds of Linux performance counters, every millisecond, with error bars."""

import importlib

from pmuscope.errors import AccessError, EventError, FormatError, PmuscopeError

__version__ = "0.1.0"
__all__ = ["AccessError", "EventError", "FormatError", "PmuscopeError", "Run", "load", "read_samples"]

# NumPy and Arrow take ten times longer to import than Python takes to start, so these load on first use.
_LAZY = {
    "Run": "pmuscope.run",
    "load": "pmuscope.loading",
    "read_samples": "pmuscope.formats.perfdata.table",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pmuscope.formats.perfdata.table import read_samples
    from pmuscope.loading import load
    from pmuscope.run import Run


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'pmuscope' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
