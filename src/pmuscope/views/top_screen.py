"""`top` on a terminal. It uses curses, which sends only what changed and costs far less than a widget library."""

import contextlib
import curses
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator

from pmuscope.errors import PmuscopeError
from pmuscope.views.top import Frame, View

_RESIZE_POLL_SECONDS = 0.25
_ESCAPE_DELAY_MS = 25
_ROLES = {
    "title": curses.A_BOLD,
    "heading": curses.A_REVERSE,
    "cursor": curses.A_BOLD | curses.A_UNDERLINE,
    "": 0,
}
_KEYS: dict[int | str, str] = {
    curses.KEY_UP: "up",
    curses.KEY_DOWN: "down",
    curses.KEY_LEFT: "left",
    curses.KEY_RIGHT: "right",
    curses.KEY_PPAGE: "pageup",
    curses.KEY_NPAGE: "pagedown",
    curses.KEY_HOME: "home",
    curses.KEY_END: "end",
    "\x1b": "escape",
    **dict.fromkeys((curses.KEY_ENTER, "\n", "\r"), "enter"),
    **dict.fromkeys((curses.KEY_BACKSPACE, "\x7f", "\b"), "backspace"),
}


@contextlib.contextmanager
def screen(view: View, stop: Callable[[], None]) -> Iterator[Callable[[Frame], None]]:
    """Take over the terminal, and yield a function that shows a frame. `stop` is called when the user quits.

    Keys are served by a thread, since the caller sleeps between batches.
    """
    try:
        curses.setupterm()
    except curses.error:
        raise PmuscopeError(
            f"The terminal type {os.environ.get('TERM')!r} is unknown here. Set TERM=xterm, or pipe top into cat."
        ) from None
    with contextlib.ExitStack() as stack:
        wake = os.eventfd(0, os.EFD_CLOEXEC)
        stack.callback(os.close, wake)
        window = curses.initscr()
        stack.callback(_restore_terminal)
        curses.noecho()
        curses.cbreak()
        curses.set_escdelay(_ESCAPE_DELAY_MS)
        with contextlib.suppress(curses.error):  # some terminals cannot hide it
            curses.curs_set(0)
        window.keypad(True)
        window.nodelay(True)
        lock = threading.Lock()

        def show(frame: Frame) -> None:
            with lock:
                view.show(frame)
                _draw(window, view)

        def serve_keys() -> None:
            try:
                while not view.is_finished:
                    ready = select.select([sys.stdin, wake], [], [], _RESIZE_POLL_SECONDS)[0]
                    if wake in ready or (ready and not sys.stdin.isatty()):  # the latter after a hang-up
                        return
                    with lock:
                        _take_keys(window, view)
            finally:
                stop()

        _draw(window, view)
        thread = threading.Thread(target=serve_keys)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.eventfd_write, wake, 1)
        yield show


def _restore_terminal() -> None:
    with contextlib.suppress(curses.error):  # it may be gone
        curses.endwin()


def _take_keys(window: curses.window, view: View) -> None:
    has_changed = False
    with contextlib.suppress(curses.error):  # no more keys
        while True:
            key = window.get_wch()  # a resize is a key too
            view.press(_KEYS.get(key, key if isinstance(key, str) else ""))
            has_changed = True
    if has_changed:
        _draw(window, view)


def _draw(window: curses.window, view: View) -> None:
    height, width = window.getmaxyx()
    window.erase()
    for number, (text, role) in enumerate(view.lines(width, height)[:height]):
        shown = (
            text.ljust(width * bool(role))[:width].encode(window.encoding, "replace").decode(window.encoding)
        )
        # Unlike addstr, it neither wraps nor fails in the last cell.
        window.insstr(number, 0, shown, _ROLES[role])
    window.refresh()
