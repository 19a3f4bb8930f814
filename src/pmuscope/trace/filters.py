"""Address filters, from perf's syntax with symbols to the kernel's with numbers."""

import os
import re
from collections.abc import Sequence

from pmuscope.errors import PmuscopeError
from pmuscope.events.pmus import Pmu
from pmuscope.events.syntax import parse_number
from pmuscope.trace import coresight, elf
from pmuscope.trace.existing import kernel_symbol

_FILTER = re.compile(r"\s*(filter|start|stop|tracestop)\s+([^\s/@]+)\s*(?:/\s*(\w+))?\s*(?:@\s*(.*\S))?\s*")
_RANGES = ("filter", "tracestop")


def kernel_filter(texts: Sequence[str], pmu: Pmu, *, for_tasks: bool) -> str:
    """The argument of PERF_EVENT_IOC_SET_FILTER, or an empty string for no filter."""
    filters = [_translate(one, for_tasks) for text in texts for one in text.split(",")]
    most = int(pmu.read("nr_addr_filters") or 0)
    if len(filters) > most:
        raise PmuscopeError(
            f"{pmu.name} takes at most {most} address filters, and {len(filters)} were given."
        )
    if len({"/" in one.partition("@")[0] for one in filters}) > 1 and pmu.name == coresight.PMU_NAME:
        raise PmuscopeError(
            "CoreSight cannot mix ranges with start and stop points. Keep one kind of filter."
        )
    return ",".join(filters)


def _translate(text: str, for_tasks: bool) -> str:
    match = _FILTER.fullmatch(text)
    if not match:
        raise PmuscopeError(
            f"{text!r} is not an address filter. Write filter, start or stop, then a symbol, * or START/SIZE, "
            "then @FILE unless it is in the kernel: 'filter main@./app'."
        )
    action, where, size_text, file = match.groups()
    path = os.path.realpath(file) if file else None
    if path and not for_tasks:
        raise PmuscopeError("The kernel filters by file only when it traces tasks. Give a command or -p.")
    if path and re.search(r"[\s,]", path):
        raise PmuscopeError(
            f"The kernel cannot take a space or a comma in {path!r}. Copy the file elsewhere."
        )
    if path and not os.path.isfile(path):
        raise PmuscopeError(f"The filter {text.strip()!r} names {path}, which is not a file.")
    start, size = _span(where, path)
    size = parse_number(size_text) if size_text else size
    suffix = f"@{path}" if path else ""
    if action not in _RANGES:
        return f"{action} {start:#x}{suffix}"
    if not size:
        raise PmuscopeError(f"The filter {text.strip()!r} needs a size: {action} {where}/0x100{suffix}.")
    return f"{'stop' if action == 'tracestop' else action} {start:#x}/{size:#x}{suffix}"


def _span(where: str, path: str | None) -> tuple[int, int]:
    """The start and size of a place. In a file, that is an offset and not an address."""
    if where[0].isdigit():
        return parse_number(where), 0
    if path is None:
        if (span := kernel_symbol(where)) is None:
            raise PmuscopeError(
                f"/proc/kallsyms shows no address for {where!r}. Add @FILE, or run as root if it is the kernel's."
            )
        return span
    if where == "*":
        return 0, os.path.getsize(path)
    spans = elf.read_symbols(path).named(where)
    if len(spans) != 1:
        choices = " or ".join(f"{start:#x}/{size:#x}" for start, size in spans[:8])
        fix = f"Choose {choices}." if spans else "If it is stripped, give START/SIZE as file offsets."
        raise PmuscopeError(f"{path} has {len(spans) or 'no'} functions named {where!r}. {fix}")
    return spans[0]
