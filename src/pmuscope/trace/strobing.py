"""Strobing: the kernel's `autofdo` configuration traces for one window of cycles in every period."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pmuscope.errors import PmuscopeError
from pmuscope.events.pmus import Pmu
from pmuscope.linux.settings import held_settings

_CONFIGURATION = "autofdo"
_PRESET_WINDOW = 5000
_PRESET_PERIODS = (2, 4, 8, 16, 64, 128, 512, 1024, 4096)
_LARGEST_COUNT = 0xFFFF  # the ETM's counters have 16 bits
_PARAMETERS = "kernel/config/cs-syscfg/features/strobing/params"


@dataclass(frozen=True)
class Strobing:
    window: int  # cycles
    period: int  # windows
    preset: int = 0  # 0 takes the two from machine-wide settings

    @classmethod
    def parse(cls, text: str) -> Strobing:
        """A preset's number, or WINDOW:PERIOD."""
        if re.fullmatch(r"[1-9]", text.strip()):
            return cls(_PRESET_WINDOW, _PRESET_PERIODS[int(text) - 1], int(text))
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*[:,/]\s*([0-9]{1,9})\s*", text)
        if not match or not (0 < int(match[1]) <= _LARGEST_COUNT and 1 < int(match[2]) <= _LARGEST_COUNT):
            raise PmuscopeError(
                f"--strobe {text} is neither a preset from 1 to 9 nor WINDOW:PERIOD, as in 5000:100. "
                f"The window is from 1 to {_LARGEST_COUNT} cycles, and the period from 2 to {_LARGEST_COUNT}."
            )
        return cls(int(match[1]), int(match[2]))

    def terms(self, pmu: Pmu) -> dict[str, str | None]:
        if pmu.alias(_CONFIGURATION) is None:
            raise PmuscopeError(
                f"Strobing needs the kernel's configuration {pmu.path('events', _CONFIGURATION)}, "
                "which comes with the driver coresight_etm4x from Linux 5.15 on."
            )
        return {_CONFIGURATION: None} | ({"preset": str(self.preset)} if self.preset else {})

    @contextlib.contextmanager
    def applied(self, pmu: Pmu) -> Iterator[None]:
        """Hold the machine-wide settings, unless a preset makes them needless."""
        values = {"window": self.window, "period": self.period}
        if not self.preset and pmu.sysfs.read(_PARAMETERS, "window", "value") is None:
            raise PmuscopeError(
                f"{pmu.sysfs.path(_PARAMETERS)} is missing. Use a preset from 1 to 9, "
                "or run `sudo mount -t configfs none /sys/kernel/config`."
            )
        settings = {pmu.sysfs.path(_PARAMETERS, name, "value"): str(value) for name, value in values.items()}
        with contextlib.nullcontext() if self.preset else held_settings(settings):
            yield
