"""Runs in the guest: imports the slow libraries once, then forks for each scenario that the host asks for."""

import contextlib
import gc
import importlib
import json
import os
import pickle
import pkgutil
import shutil
import signal
import subprocess
import time
from pathlib import Path

from lab import guest

OUT = Path("/opt/out")
WORK = Path("/tmp/scenario")  # in memory, because virtual time races ahead while the guest waits for the host
LIBRARIES = ("numpy", "pyarrow", "pyarrow.ipc", "pytest", "rich.console", "rich.table")
PACKAGES = ("linux", "events", "plan", "recording", "capture", "analysis", "cli")


def preload():
    for library in LIBRARIES:
        importlib.import_module(library)
    for package in PACKAGES:
        path = importlib.import_module(f"pmuscope.{package}").__path__
        for module in pkgutil.iter_modules(path, f"pmuscope.{package}."):
            with contextlib.suppress(Exception):  # the scenario that needs it reports the error
                importlib.import_module(module.name)
    gc.freeze()  # or each child's collector would copy every page


def play(request):
    os.setsid()
    directory = OUT / request["directory"]
    for name in request["programs"]:
        shutil.copy(directory / name, "/run/bin")
    for name, *options in map(str.split, request["modules"]):
        subprocess.run(["insmod", directory / f"{name}.ko", *options], check=True)
    names = vars(importlib.import_module(request["module"]))
    value = names.get("SCENARIOS", names)[request["function"]](**request["parameters"])
    (directory / "result").write_bytes(pickle.dumps(value))


def reset(session, modules):
    """Undo what a scenario may have left, even one that failed half-way."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(session, signal.SIGKILL)
    for cpu in guest.CPUS:
        guest.set_online(cpu, True)
    for module in reversed(modules):
        name = module.split()[0]
        while Path("/sys/module", name).exists() and subprocess.run(["rmmod", name]).returncode:
            time.sleep(0.5)  # its events are still closing
    for path, value in DEFAULTS.items():
        path.write_text(value)


def serve(request):
    WORK.mkdir()
    WORK.chmod(0o777)
    os.chdir(WORK)
    scenario = guest.Process(lambda: play(request), merge_output=True)
    output = scenario.wait().stdout
    reset(scenario.pid, request["modules"])
    os.chdir("/")
    (OUT / request["directory"] / "output").write_text(output)
    shutil.copytree(WORK, OUT / request["directory"] / "files", copy_function=shutil.copyfile)
    shutil.rmtree(WORK)


DEFAULTS = {path: path.read_text() for path in (guest.mux_interval_file(guest.CORE_PMU), guest.PARANOID)}

if __name__ == "__main__":
    preload()
    with open(next(Path("/dev").glob("vport*p1")), "r+b", buffering=0) as host:
        host.write(b"ready\n")
        for line in host:
            serve(json.loads(line))
            host.write(b"done\n")
