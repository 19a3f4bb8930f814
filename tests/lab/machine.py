"""A running guest, seen from the host."""

import json
import pickle
import select
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import parts

# Time is virtual: an instruction takes 2 ns and idle time is skipped, whatever the host's load.
QEMU = (
    "qemu-system-aarch64 -accel tcg -icount shift=1,sleep=off -machine virt,gic-version=3 -cpu neoverse-n1"
    " -smp 4,sockets=2,cores=2 -m 2G -nic none -nodefaults -display none -no-reboot"
    " -device virtio-serial-pci -chardev stdio,id=host,signal=off -device virtserialport,chardev=host,nr=1"
)
KERNEL_ARGUMENTS = "loglevel=5 panic=-1 cryptomgr.notests"
BOOT_TIMEOUT_S = 600


class LabError(Exception):
    """A scenario raised, hung, or upset the guest's kernel."""


@dataclass(frozen=True)
class Outcome:
    """What a scenario left behind."""

    value: Any  # what it returned
    directory: Path  # the files that it wrote in its working directory
    kernel: str
    parameters: dict[str, Any]


class Machine:
    """One guest. It boots on first use and after a hang or crash, and is frozen between scenarios."""

    def __init__(self, kernel, directory):
        self.kernel = kernel
        self._job, self._out, self._console = directory / "job", directory / "out", directory / "console"
        self._qemu = None
        self._served = 0
        self._out.mkdir()
        self._stage_code()

    def run(self, function, parameters, *, modules=(), programs=(), timeout_s=300):
        """Call a module-level function of a file in this directory in the guest."""
        self._served += 1
        name = f"{self._served}-{function.__name__}"
        directory = self._out / name
        directory.mkdir()
        built = [parts.module(module.split()[0], self.kernel) for module in modules]
        for path in built + [parts.program(program) for program in programs]:
            shutil.copy(path, directory)
        request = {
            "directory": name,
            "module": f"lab.{Path(function.__code__.co_filename).stem}",
            "function": function.__name__,
            "parameters": parameters,
            "modules": modules,
            "programs": programs,
        }
        try:
            if self._qemu is None:
                self._boot()
            self._serve(request, timeout_s)
        except BaseException:
            self.close()
            raise
        output = (directory / "output").read_text()
        if not (directory / "result").exists():
            raise LabError(f"{function.__name__} failed in the guest:\n{output}")
        print(output, end="")
        value = pickle.loads((directory / "result").read_bytes())
        return Outcome(value, directory / "files", self.kernel, parameters)

    def close(self):
        if self._qemu is not None:
            with self._qemu:
                self._qemu.kill()
            self._qemu = None

    def _stage_code(self):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(parts.LAB.parent.parent / "src/pmuscope", self._job / "pmuscope", ignore=ignore)
        shutil.copytree(parts.LAB, self._job / "lab", ignore=ignore)
        for helper in parts.LAB.parent.glob("*.py"):
            shutil.copy(helper, self._job)
        parts.compile_python(self._job, "/opt/job")

    def _boot(self):
        command = ["setpriv", "--pdeathsig", "KILL", *QEMU.split(), "-append", KERNEL_ARGUMENTS]
        command += ["-kernel", parts.kernel(self.kernel) / "vmlinuz", "-initrd", parts.initrd(self.kernel)]
        command += ["-serial", f"file:{self._console}"]
        shares = {"root": parts.userland(), "site": parts.wheels(), "job": self._job, "out": self._out}
        for tag, path in shares.items():
            options = (
                f"mount_tag={tag},path={str(path).replace(',', ',,')},security_model=none,multidevs=remap"
            )
            command += ["-virtfs", f"local,{options},readonly={'off' if tag == 'out' else 'on'}"]
        self._console.write_text("")
        # In its own session, or being stopped would earn it a SIGHUP if the tests' shell exits.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._qemu = subprocess.Popen(command, start_new_session=True, **pipes)
        self._await_reply(BOOT_TIMEOUT_S)

    def _serve(self, request, timeout_s):
        logged = self._console.stat().st_size
        self._qemu.stdin.write(json.dumps(request).encode() + b"\n")
        self._qemu.send_signal(signal.SIGCONT)
        self._await_reply(timeout_s)
        log = self._console.read_bytes()[logged:].decode(errors="replace")
        if "Call trace:" in log or "Traceback" in log:
            raise LabError(f"The guest complained:\n{log}")

    def _await_reply(self, timeout_s):
        answered = select.select([self._qemu.stdout], [], [], timeout_s)[0]
        if not (answered and self._qemu.stdout.readline()):
            what = "stopped" if answered else f"did not answer in {timeout_s} s"
            console = self._console.read_text(errors="replace")[-6000:]
            raise LabError(f"The guest {what}. Its console ends:\n{console}")
        self._qemu.send_signal(
            signal.SIGSTOP
        )  # an idle guest would race through virtual time on a whole core
