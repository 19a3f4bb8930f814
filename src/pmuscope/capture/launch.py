"""What every live run has: its command, if any, the signals that stop it, and its exit status."""

import contextlib
import signal

from pmuscope.capture.command import Command
from pmuscope.capture.stopping import Stopper
from pmuscope.capture.target import Target


class Launch(contextlib.ExitStack):
    """A subclass calls `_launch` before it opens anything, and closes itself if opening fails."""

    _status: int | None = None

    def _launch(self, target: Target) -> None:
        # The fork comes first, so that the command inherits none of the signal handlers.
        self.command = Command(target.command) if target.command else None
        self._ending = self.enter_context(contextlib.ExitStack())  # what `finish` undoes
        if self.command:
            self._ending.callback(self.command.close)
        self.stopper = self.enter_context(Stopper(target, self.command))

    def finish(self) -> int:
        """End the command if it still runs. Its status counts, unless the time limit cut it short."""
        if self._status is None:
            if self.command and self.stopper.signalled == signal.SIGINT:
                self.command.wait(0.5)  # a Ctrl-C has reached it too
            status_counts = self.command and (self.command.has_ended() or self.stopper.signalled)
            self._ending.close()
            self._status = (self.command.status or 0) if self.command and status_counts else 0
        return self._status
