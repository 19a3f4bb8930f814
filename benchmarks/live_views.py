"""`top` and `serve` beside `record`, for 240 tracepoints at 1 ms on all CPUs: CPU time and memory. Needs root.

The three run at the same time, so that they see the same machine. Usage: live_views.py [SECONDS [OPTION ...]]
"""

import fcntl
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from harness import PMUSCOPE, fastest, measure, show

EVENTS = 240
SCRAPE_SECONDS = 15
WARM_UP_SECONDS = 5
BUSY = "while :; do ls -lR /usr/include >/dev/null; sleep 0.1; done"


def tracepoints():
    listed = json.loads(measure(PMUSCOPE, "list", "tracepoint", "--json").stdout)["events"]
    systems = ("sched:", "kmem:", "timer:", "irq:", "syscalls:sys_enter")
    return [event["name"] for system in systems for event in listed if event["name"].startswith(system)][
        :EVENTS
    ]


def cpu_seconds(process):
    return (
        sum(
            int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def memory_mb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def start_top(arguments):
    ours, theirs = os.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"}
    process = subprocess.Popen([PMUSCOPE, "top", *arguments], stdin=theirs, stdout=theirs, env=environment)
    os.close(theirs)

    def drain():
        with suppress(OSError):
            while os.read(ours, 1 << 16):
                pass

    threading.Thread(target=drain, daemon=True).start()
    return process


def main():
    seconds = int(sys.argv[1]) if len(sys.argv) > 1 else 60
    arguments = ["-a", "-e", ",".join(tracepoints()), "--slice", "1ms", *sys.argv[2:]]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as directory:
        load = subprocess.Popen(["sh", "-c", BUSY])
        tools = {
            "record": subprocess.Popen(
                [PMUSCOPE, "record", "-o", f"{directory}/run.pmu", *arguments], stderr=subprocess.DEVNULL
            ),
            "top": start_top(arguments),
            "serve": subprocess.Popen(
                [PMUSCOPE, "serve", "--port", "0", *arguments], stderr=subprocess.PIPE, text=True
            ),
        }
        try:
            url = next(line for line in tools["serve"].stderr if "serving" in line).split()[-1]
            time.sleep(WARM_UP_SECONDS)
            opener.open(url).read()
            warm = {name: cpu_seconds(tool) for name, tool in tools.items()}
            memories = []
            for _ in range(max(seconds // SCRAPE_SECONDS, 1)):
                time.sleep(SCRAPE_SECONDS)
                opener.open(url).read()
                memories.append({name: memory_mb(tool) for name, tool in tools.items()})
            whole = {name: cpu_seconds(tool) for name, tool in tools.items()}
        finally:
            for process in (load, *tools.values()):
                process.terminate()
            for process in (load, *tools.values()):
                process.wait()
    steady = {name: (whole[name] - warm[name]) / (len(memories) * SCRAPE_SECONDS) for name in tools}
    show("record: CPU in all, and once running", f"{whole['record']:.2f} s, {steady['record']:.2%} of a core")
    for name in ("top", "serve"):
        for label, figures in (("in all", whole), ("once running", steady)):
            ratio = figures[name] / figures["record"]
            show(f"{name}: CPU {label}", f"{ratio:.2f}x record's", ratio <= 2, "at most 2x")
        first, last = memories[0][name], memories[-1][name]
        show(
            f"{name}: peak memory at the first and last scrape",
            f"{first:.1f} MB, {last:.1f} MB",
            last <= first * 1.05,
            "flat",
        )
    completion = fastest(5, PMUSCOPE, "completion", "bash", "--line=pmuscope stat -e sched:")
    show("completing an event's name", f"{completion.wall_s * 1000:.0f} ms")


if __name__ == "__main__":
    main()
