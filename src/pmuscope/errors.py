"""The errors that pmuscope raises on purpose. Each message names the cause and the smallest fix."""

from collections.abc import Iterable
lazy import difflib


class PmuscopeError(Exception):
    """Something the user can put right. The command prints it without a traceback."""

    exit_status = 2


class EventError(PmuscopeError):
    """An event or metric is misspelt, malformed or absent from this machine."""


class AccessError(PmuscopeError):
    """The kernel refused to count."""


class FormatError(PmuscopeError):
    """A file is not what it claims to be."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the known names nearest to `word`, or an empty string."""
    by_folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:200], by_folded, n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(by_folded[name] for name in close)}?" if close else ""
