"""pmuscope completion: the shell's script only passes on the line, and the answers come from the real parser."""

import argparse
import contextlib
import os
import re
import shlex
from collections.abc import Iterable

from pmuscope.cli.main import build_parser
from pmuscope.errors import PmuscopeError
lazy from pmuscope.analysis.grouping import KEYS
lazy from pmuscope.events.listing import list_events
lazy from pmuscope.events.metrics import list_metrics
lazy from pmuscope.events.resolver import Resolver

# With no answers, each shell completes file names.
_SCRIPTS = {
    "bash": r"""_pmuscope() {
    mapfile -t COMPREPLY < <(pmuscope completion bash --line="${COMP_LINE:0:COMP_POINT}" --word="$2" 2>/dev/null)
    [[ ${COMPREPLY[0]} != *: ]] || compopt -o nospace
}
complete -o default -F _pmuscope pmuscope""",
    "zsh": r"""#compdef pmuscope
_pmuscope() {
    local line="${(j: :)words[1,CURRENT-1]} ${(q)PREFIX}"
    local -a found=(${(f)"$(pmuscope completion zsh --line="${line%\'\'}" 2>/dev/null)"})
    (( $#found )) || { _files; return }
    compadd -S '' -- ${(M)found:#*:}
    compadd -- ${found:#*:}
}
compdef _pmuscope pmuscope""",
    "fish": r"""function __pmuscope_complete
    pmuscope completion fish --line=(commandline -cp | string collect) 2>/dev/null
    or __fish_complete_path (commandline -ct)
end
complete -c pmuscope -f -a '(__pmuscope_complete)'""",
}
_LIST_DESTS = ("event", "metrics", "by")  # options whose values are separated by commas


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Save the script once, with `pmuscope completion bash > ~/.pmuscope.bash`, and put "
        "`source ~/.pmuscope.bash` in the shell's start-up file. The same goes for zsh and fish."
    )
    parser.add_argument("shell", choices=_SCRIPTS)
    parser.add_argument("--line", help=argparse.SUPPRESS)  # up to the cursor
    parser.add_argument("--word", help=argparse.SUPPRESS)  # the end of it that bash replaces


def run(args: argparse.Namespace) -> int:
    if args.line is None:
        print(_SCRIPTS[args.shell])
        return 0
    *words, current = _split(args.line)
    # bash ends a word at : and =, and replaces only what follows.
    kept = 0 if args.word is None else max(len(current) - len(args.word), 0)
    found = [answer[kept:] for answer in complete(words[1:], current) if answer.isprintable()]
    for answer in found:
        print(answer)
    return 0 if found else 1


def _split(line: str) -> list[str]:
    """The words of a line that may end inside quotes. The last is the one at the cursor, and may be empty."""
    for closing in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *words, last = shlex.split(f"{line}\0{closing}")
            return [*words, last[:-1]]
    return [""]


def complete(words: list[str], current: str) -> list[str]:
    """What `current` may become, after these words of a pmuscope command line."""
    parser = build_parser(words[:1])
    awaited: argparse.Action | None = None
    for position, word in enumerate(words):
        positional = next((action for action in parser._actions if not action.option_strings), None)
        if awaited:
            awaited = None
        elif word.startswith("-") and word != "--":
            action = parser._option_string_actions.get(word)
            awaited = action if action and action.nargs != 0 else None
        elif isinstance(positional, argparse._SubParsersAction):
            if word not in positional.choices:
                return []
            parser = positional.choices[word]
        elif word == "--" or (positional and positional.nargs == argparse.REMAINDER):
            return _programs(current) if words[position:] == ["--"] else []
    if awaited:
        return _values(awaited, current)
    option, equals, value = current.partition("=")
    if equals and option in parser._option_string_actions:
        return [f"{option}={answer}" for answer in _values(parser._option_string_actions[option], value)]
    if current.startswith("-"):
        listed = (action for action in parser._actions if action.help != argparse.SUPPRESS)
        return _starting(current, (name for action in listed for name in action.option_strings))
    positional = next((action for action in parser._actions if not action.option_strings), None)
    return _values(positional, current) if positional else []


def _values(action: argparse.Action, current: str) -> list[str]:
    if action.choices:
        return _starting(current, action.choices)
    if action.dest not in (*_LIST_DESTS, "pattern"):
        return []
    last = re.split("[,{]", current)[-1]
    try:
        names = _names(action.dest, last)
    except PmuscopeError:
        return []
    return [current.removesuffix(last) + name for name in _starting(last, names)]


def _names(dest: str, prefix: str) -> Iterable[str]:
    if dest == "by":
        return KEYS
    if dest == "metrics":
        return [name for one in list_metrics(Resolver()) for name in (one.full_name, *one.groups)]
    events = [event for event in list_events(Resolver(), []) if event["kind"] != "watchpoint"]
    names = _starting(prefix, (event["name"] for event in events))
    # Thousands of tracepoints are offered a system at a time.
    systems = {name.partition(":")[0] + ":" * (":" in name) for name in names}
    return systems if len(systems) > 1 else names


def _programs(prefix: str) -> list[str]:
    names = []
    for directory in os.get_exec_path() if prefix else ():
        with contextlib.suppress(OSError):
            names += os.listdir(directory)
    return _starting(prefix, names)


def _starting(prefix: str, names: Iterable[str]) -> list[str]:
    return sorted({name for name in names if name.startswith(prefix)})
