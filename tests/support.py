"""What tests share: running the command, building C programs, and saying what a test needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "pmuscope"]


def lacking(reason):
    """Skip for want of root, a tool or data. CI must have all three, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {reason}")
    pytest.skip(f"needs {reason}")


def need_root():
    if os.geteuid():
        lacking("root")


def need_tool(name):
    return shutil.which(name) or lacking(f"the program {name}")


def shared_data(relative):
    """A path in the third-party test data, which lies beside the checkout or at $PMUSCOPE_TEST_DATA."""
    path = Path(os.environ.get("PMUSCOPE_TEST_DATA", REPOSITORY.parent / "shared/data")) / relative
    return path if path.exists() else lacking(f"the test data {relative}")


def pmuscope(*arguments, status=0, **options):
    """Run the command, and check its exit status and that it printed no traceback."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def pmuscope_json(command, *arguments, **options):
    done = pmuscope(command, "--json", *arguments, **options)
    return json.loads(done.stderr if command == "stat" else done.stdout)


def compile_c(source, directory, *flags):
    """Build a C file into `directory` and return the program's path."""
    program = Path(directory) / Path(source).stem
    subprocess.run([need_tool("gcc"), "-O1", "-pthread", "-o", program, source, *flags], check=True)
    return program
