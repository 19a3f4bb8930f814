"""top and completion as a person meets them: in tmux."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import need_root, need_tool, pmuscope

from pmuscope.cli.completion import complete


class Terminal:
    def __init__(self, directory):
        self._directory = directory
        self._tmux = [need_tool("tmux"), "-u", "-f", os.devnull, "-S", directory / "tmux"]

    def tmux(self, *arguments, check=True):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {"PATH": path, "HOME": str(self._directory), "LANG": "C.UTF-8"}
        options = {"cwd": self._directory, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([*self._tmux, *arguments], check=check, **options).stdout

    def start(self, *shell):
        self.tmux("new", "-d", "-x", "110", "-y", "20", need_tool(shell[0]), *shell[1:])
        self.type("echo ready$SHLVL.", "Enter")
        self.wait_for(r"ready\d")

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def wait_for(self, pattern):
        deadline = time.monotonic() + 60
        while not re.search(pattern, screen := self.tmux("capture-pane", "-p"), re.MULTILINE):
            assert time.monotonic() < deadline, screen
            time.sleep(0.1)
        return screen


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.tmux("kill-server", check=False)


def test_top_sorts_filters_drills_down_and_quits(terminal):
    need_root()
    terminal.start("bash", "--norc")
    terminal.type("pmuscope top -I 100 -e major-faults,cpu-clock,cs; echo status $?", "Enter")
    assert "INCOMPLETE" not in terminal.wait_for(r"^cpu-clock .* ms/s +[▁-█]{3}")
    terminal.type("S")
    terminal.wait_for(r"^major-faults.*\ncpu-clock.*\ncs")
    terminal.type("/", "clo", "Enter")
    assert "major-faults" not in terminal.wait_for("/ filter: clo")
    terminal.type("Enter")
    terminal.wait_for(r"^cpu .*\n0 .* ms/s")
    terminal.tmux("resize-window", "-x", "60", "-y", "8")
    terminal.wait_for(r"\A(.*\n){7}1/\d+  Esc back")
    terminal.type("q")
    terminal.wait_for("^status 0")


def test_top_keeps_a_command_off_the_screen_and_returns_its_status(terminal):
    terminal.start("bash", "--norc")
    terminal.type("pmuscope top -- sh -c 'echo $((6*7))noise; exit 3'; echo status $?", "Enter")
    screen = terminal.wait_for("^status 3")
    assert "page-faults" in screen and "42noise" not in screen


def test_top_restores_the_terminal_after_ctrl_c(terminal):
    terminal.start("bash", "--norc")
    terminal.type("stty -g >before; pmuscope top -I 100 -- sleep 99", "Enter")
    terminal.wait_for("^page-faults")
    terminal.type("C-c")
    terminal.wait_for("stty -g >before")
    terminal.type("stty -g | cmp - before; echo status $?", "Enter")
    terminal.wait_for("^status 0")


def test_top_in_a_pipe_adds_up():
    program = "import time; b'x' * (20 << 20); time.sleep(0.3)"
    arguments = ["-e", "page-faults", "-I", 100, "--", sys.executable, "-Sc", program]
    frames = [json.loads(line) for line in pmuscope("top", "--json", *arguments).stdout.splitlines()]
    (row,) = frames[-1]["rows"]
    assert row["total"] == sum(part["total"] for part in frames[-1]["parts"]) > 0
    assert row["peak"] > row["mean"] and frames[-1]["health"]["complete"]
    assert "\x1b" not in pmuscope("top", *arguments).stdout


@pytest.mark.parametrize(
    "shell", [("bash", "--norc"), ("zsh", "-f"), ("fish", "--no-config")], ids=lambda shell: shell[0]
)
def test_shells_complete(terminal, tmp_path, shell):
    need_root()
    (tmp_path / "script").write_text(pmuscope("completion", shell[0]).stdout)
    (tmp_path / "sample.pmu").touch()
    terminal.start(*shell)
    terminal.type("autoload compinit; compinit -u; " * (shell[0] == "zsh") + "source ./script", "Enter")
    for typed, completed in [
        ("pmuscope rec", "pmuscope record"),
        ("pmuscope stat -e cs,sched:sched_swi", "pmuscope stat -e cs,sched:sched_switch"),
        ("pmuscope stat --event=page-f", "pmuscope stat --event=page-faults"),
        ("pmuscope catalog ", "add +show"),
        ("pmuscope report samp", "pmuscope report sample.pmu"),
    ]:
        terminal.type(typed, "Tab", *["Tab"] * (typed.endswith(" ") and shell[0] == "bash"))
        terminal.wait_for(completed)
        terminal.type("C-u")


@pytest.mark.parametrize(
    ("line", "current", "expected"),
    [
        ("", "di", ["diff"]),
        ("diff", "--fail-a", ["--fail-above"]),
        ("stat --engine", "sw", ["switch"]),
        ("report --by", "host,soc", ["host,socket"]),
        ("stat -a -M", "cpus_u", ["cpus_utilized"]),
        ("stat -e", "{cs,task-c", ["{cs,task-clock"]),
        ("stat -- ls", "--ev", []),
        ("nonsense", "", []),
    ],
)
def test_answers(line, current, expected):
    assert complete(line.split(), current) == expected


def test_help_loads_no_completion():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pmuscope", "--help"], capture_output=True
    )
    assert b"numpy" not in imports.stderr and b"completion" not in imports.stderr


@pytest.mark.parametrize("pattern", ["[b", "*x"])
def test_top_filters_json_by_part_or_glob(pattern):
    events = "task-clock,software/config=2,name=[b]x/"
    lines = pmuscope("top", "-e", events, "--filter", pattern, "--json", "--", "true").stdout.splitlines()
    frame = json.loads(lines[-1])
    assert {row["name"] for row in frame["rows"] + frame["parts"]} == {"[b]x"}
