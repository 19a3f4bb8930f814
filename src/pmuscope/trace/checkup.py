"""Whether this machine can record hardware trace, and whether it can decode it."""

from importlib.util import find_spec

from pmuscope.capture.checkup import Check
from pmuscope.errors import PmuscopeError
from pmuscope.events.resolver import Resolver
from pmuscope.trace import elf, opencsd
from pmuscope.trace.setup import trace_families


def check_trace(resolver: Resolver) -> list[Check]:
    try:
        recording = True, f"`pmuscope trace record` can use {', '.join(trace_families(resolver))}"
    except PmuscopeError as error:
        recording = False, str(error)
    lacks = []
    try:
        opencsd.library()
    except PmuscopeError as error:
        lacks.append(str(error))
    if not all(map(find_spec, ("numba", "elftools"))):
        lacks.append(f"Decoding needs numba and pyelftools. {elf.INSTALL_EXTRA}")
    decoding = " ".join(lacks) or "OpenCSD is installed, so CoreSight trace from any machine decodes"
    return [Check("hardware trace", *recording), Check("trace decoding", not lacks, decoding)]
