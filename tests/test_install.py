"""The package installs as users install it, and works away from the checkout."""

import json
import subprocess
import sys

import pytest
from support import REPOSITORY, lacking, need_tool


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_command_records_and_reports(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY)
        (package,) = tmp_path.glob("pmuscope-*-py3-none-any.whl")
    else:
        need_tool("git")
        package = (
            f"git+{REPOSITORY.as_uri()}" if (REPOSITORY / ".git").exists() else lacking("a git checkout")
        )
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", package)
    run("env/bin/pmuscope", "record", "-e", "page-faults", "--", "ls")
    assert json.loads(run("env/bin/pmuscope", "report", "--json"))["totals"][0]["value"] > 0
