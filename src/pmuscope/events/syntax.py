"""perf's event syntax, from text to unresolved specifications."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pmuscope.errors import EventError
from pmuscope.files import read_text

MOST_EVENTS = 10_000
_LARGEST_FILE_BYTES = 1 << 20
_LONGEST_EVENT = 1000
_LONGEST_RANGE = 1024

MODIFIERS = "ukhIGHpPSDWeb"
_TOKEN = re.compile(
    r"""(?P<skip>[\s,;"']+|\#[^\n]*)
      | (?P<open>\{) | (?P<close>\}(?::(?P<group_modifiers>\w*))?)
      | (?P<event>
            mem:[^\s,;{}/"']*(?:/\d+[^\s,;{}/"']*)?(?:/[^/\n]*/:?\w*)?
          | @[^,\n]+
          | [^\s,;{}/"']+(?:/[^/\n]*/[^\s,;{}"']*)?
        )""",
    re.VERBOSE,
)
_RANGE = re.compile(r"(?<==)(0x[0-9a-f]+|\d+)-(0x[0-9a-f]+|\d+)(?=\s*[,/])", re.IGNORECASE)


@dataclass(frozen=True)
class Spec:
    """One event as written."""

    text: str
    group: int | None = None
    group_modifiers: str = ""
    origin: str = ""  # "FILE, line N: " for messages


def parse_event_lists(lists: Iterable[str]) -> list[Spec]:
    """Split lists such as "cycles,{a,b}:u,@FILE" into events. A range in a term gives an event per value."""
    parser = _Parser()
    specs: list[Spec] = []
    for text in lists:
        for spec in parser.parse(text, None):
            specs += _expand_ranges(spec)
            refuse_too_many(len(specs))
    return specs


def refuse_too_many(count: int) -> None:
    if count > MOST_EVENTS:
        raise EventError(f"That is more than the limit of {MOST_EVENTS:,} events. Ask for fewer.")


class _Parser:
    def __init__(self) -> None:
        self._groups = 0

    def parse(self, text: str, path: str | None) -> Iterator[Spec]:
        members: list[Spec] | None = None
        at, line = 0, 1
        while at < len(text):
            origin = f"{path}, line {line}: " if path else ""
            token = _TOKEN.match(text, at)
            if not token:
                raise EventError(
                    f"{origin}A '/' is not closed in {_around(text, at)!r}. Write terms as pmu/term=value/."
                )
            at, line = token.end(), line + token[0].count("\n")
            if token["open"]:
                if members is not None:
                    raise EventError(f"{origin}Groups cannot nest. Remove the inner braces.")
                members = []
            elif token["close"]:
                if not members:
                    raise EventError(f"{origin}A '}}' closes no group of events. Write groups as {{a,b}}.")
                self._groups += 1
                modifiers = token["group_modifiers"] or ""
                yield from (replace(spec, group=self._groups, group_modifiers=modifiers) for spec in members)
                members = None
            elif token["event"]:
                specs = self._event(token["event"], origin, path)
                if members is None:
                    yield from specs
                else:
                    members += specs
        if members is not None:
            raise EventError(f"A '{{' is not closed in {path or repr(_around(text, at))}. Add the '}}'.")

    def _event(self, text: str, origin: str, path: str | None) -> list[Spec]:
        if len(text) > _LONGEST_EVENT:
            raise EventError(f"{origin}An event is longer than the limit of {_LONGEST_EVENT} characters.")
        if not text.startswith("@"):
            return [Spec(text, origin=origin)]
        if path:
            raise EventError(f"{origin}An event file cannot name another. Give both with -e.")
        name = text[1:].strip()
        lines = "\n".join(read_text(name, _LARGEST_FILE_BYTES).splitlines())
        specs = list(self.parse(lines, name))
        if not specs:
            raise EventError(f"{name} names no events. Write one on each line.")
        return specs


def _around(text: str, at: int) -> str:
    return text[max(at - 30, text.rfind("\n", 0, at) + 1) : at + 30].partition("\n")[0]


def _expand_ranges(spec: Spec) -> list[Spec]:
    texts = [spec.text]
    for match in reversed(list(_RANGE.finditer(spec.text))):
        first, last = parse_number(match[1]), parse_number(match[2])
        if not 0 <= last - first < _LONGEST_RANGE:
            raise EventError(f"{spec.origin}The range {match[0]} must rise, by less than {_LONGEST_RANGE}.")
        refuse_too_many(len(texts) * (last - first + 1))
        spell = hex if match[1].lower().startswith("0x") else str
        values = range(first, last + 1)
        texts = [
            text[: match.start()] + spell(value) + text[match.end() :] for value in values for text in texts
        ]
    return [replace(spec, text=text) for text in texts]


def parse_number(text: str) -> int:
    if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,32}|[0-9]{1,32}", text):
        raise EventError(f"{text!r} is not a number. Write it in decimal, or in hex with 0x.")
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def parse_terms(text: str) -> list[tuple[str, str | None]]:
    """Split "event=0x3c,edge" into names and values."""
    terms = (term.partition("=") for term in re.findall(r"(?:'[^']*'|[^,])+", text) if term.strip())
    return [(name.strip(), value.strip().strip("'") if equals else None) for name, equals, value in terms]


def modifier_flags(modifiers: str) -> frozenset[str]:
    """The attr bits that modifiers set. Those that only affect sampling (p, P, S) or BPF (b) set none."""
    if unknown := set(modifiers) - set(MODIFIERS):
        raise EventError(f"{min(unknown)!r} is not a modifier. The modifiers are {', '.join(MODIFIERS)}.")
    flags: set[str] = set()
    for choices in ({"u": "user", "k": "kernel", "h": "hv"}, {"G": "guest", "H": "host"}):
        if choices.keys() & set(modifiers):
            flags |= {f"exclude_{level}" for letter, level in choices.items() if letter not in modifiers}
    switches = {"I": "exclude_idle", "D": "pinned", "e": "exclusive"}
    return frozenset(flags | {flag for letter, flag in switches.items() if letter in modifiers})
