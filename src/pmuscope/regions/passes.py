"""The devices that count in regions. They serve one region at a time, whichever thread it is on."""

import contextlib
import threading
from collections.abc import Sequence

from pmuscope.capture.devices import RegionDevice

type DeviceValues = list[dict[int, float]]  # for each device, by event


class Passes:
    def __init__(self, devices: Sequence[RegionDevice]) -> None:
        self.devices = devices
        self._in_use = threading.Lock()
        self._is_closing = False

    def enter(self, region: str) -> bool:
        """Start each device's next pass, unless another thread's region has them."""
        if not self._in_use.acquire(blocking=False):
            return False
        with contextlib.ExitStack() as undo:
            undo.callback(self._release)
            for device in self.devices:
                device.enter(region)
                undo.callback(device.leave, region)
            undo.pop_all()
        return True

    def leave(self, region: str) -> DeviceValues:
        try:
            return [dict(device.leave(region)) for device in self.devices]
        finally:
            self._release()

    def _release(self) -> None:
        self._in_use.release()
        if self._is_closing:
            self.close()

    def close(self) -> None:
        """Close the devices, now or when the region that has them ends."""
        self._is_closing = True
        if self._in_use.acquire(blocking=False):
            for device in self.devices:
                device.close()
