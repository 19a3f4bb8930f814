"""Output files and progress."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

lazy from rich.console import Console
lazy from rich.live import Live

from pmuscope.cli.options import tell
from pmuscope.durations import SECOND, format_duration
from pmuscope.files import create_output
from pmuscope.recording.layout import Health


def create_keeping(path: str, *, force: bool = False) -> BinaryIO:
    """Create a file. An earlier one is renamed, and the user is told, unless `force` says to replace it."""

    def announce(backup: str) -> None:
        tell(f"the earlier {path} is now {backup}")

    return create_output(path, kept_as=None if force else announce)


def create_text(path: str) -> TextIO:
    """Create a text file. It replaces earlier text, as a shell's > would, but never a recording."""
    is_binary = False
    if os.path.isfile(path):
        with open(path, "rb") as earlier:
            is_binary = b"\0" in earlier.read(64)
    raw = create_keeping(path, force=not is_binary)
    return io.TextIOWrapper(io.BufferedWriter(raw), "utf-8")


@contextlib.contextmanager
def run_progress(
    verb: str, health: Health, total_ns: int | None, *, shown: bool = True
) -> Iterator[Callable[[], None]]:
    """A status line on a terminal, from the second second on. Call what it yields after each batch."""
    with contextlib.ExitStack() as stack:
        live = None

        def update() -> None:
            nonlocal live
            if not (shown and sys.stderr.isatty()) or health.duration_ns < SECOND:
                return
            if live is None:
                live = stack.enter_context(
                    Live(console=Console(stderr=True), auto_refresh=False, transient=True)
                )
            of_total = f" of {format_duration(total_ns)}" if total_ns else ""
            slices = f", {health.slices_delivered:,} slices" if health.slices_delivered else ""
            live.update(
                f"{verb} {health.duration_ns // SECOND} s{of_total}{slices}. Ctrl-C stops.", refresh=True
            )

        yield update
