"""Hundreds of Linux performance counters, every millisecond, with error bars."""

from pmuscope.errors import AccessError, EventError, FormatError, PmuscopeError

# NumPy and Arrow take ten times longer to import than Python takes to start, so these load on first use.
lazy from pmuscope.formats.perfdata.table import read_samples
lazy from pmuscope.loading import load
lazy from pmuscope.regions.counters import Counters
lazy from pmuscope.regions.whole import measure
lazy from pmuscope.run import Run
lazy from pmuscope.trace.opening import decode_trace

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
