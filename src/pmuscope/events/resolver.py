"""Turning event specifications into encodings for one machine."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from pmuscope.errors import AccessError, EventError, suggestion
from pmuscope.events import generic
from pmuscope.events.catalog import CORE, Catalog
from pmuscope.events.catalog_cpuid import read_cpu_id
from pmuscope.events.model import Encoding, Event
from pmuscope.events.pmus import Alias, Pmu, Pmus, by_family
from pmuscope.events.syntax import (
    MODIFIERS,
    Spec,
    modifier_flags,
    parse_event_lists,
    parse_number,
    parse_terms,
    refuse_too_many,
)
from pmuscope.linux import abi
from pmuscope.linux.sysfs import Sysfs
from pmuscope.linux.tracefs import Tracefs

type Terms = list[tuple[str, str | None]]

NO_CORE_PMU = "this machine has no core PMU"
_SAMPLING_TERMS = ("period", "freq", "metric-id", "percore")
_BREAKPOINT = re.compile(r"mem:([^/:]*)(?:/(\d+))?(?::([rwx]+))?(?:/([^/]*)/)?:?(\w*)")
_ACCESS = {"r": abi.HW_BREAKPOINT_R, "w": abi.HW_BREAKPOINT_W, "x": abi.HW_BREAKPOINT_X}


class UnknownName(EventError):
    """Its message is made on demand: metrics try many names, and finding what was meant is slow."""

    def __init__(self, explain: Callable[[], str]) -> None:
        self._explain = explain

    def __str__(self) -> str:
        return self._explain()


class Resolver:
    def __init__(self, sysfs: Sysfs | None = None) -> None:
        self.sysfs = sysfs or Sysfs()
        self.pmus = Pmus(self.sysfs)
        self.tracefs = Tracefs(self.sysfs)

    @cached_property
    def catalog(self) -> Catalog:
        core_ids = {pmu.name: read_cpu_id(self.sysfs, pmu.cpus[0]) for pmu in self.pmus.cores if pmu.cpus}
        return Catalog(next(iter(core_ids.values()), "") or read_cpu_id(self.sysfs), core_ids)

    def alias(self, pmu: Pmu, name: str) -> Alias | None:
        """What a name means on a PMU. The kernel's meaning comes before the catalog's."""
        return pmu.alias(name) or self.catalog.alias(pmu, name)

    def alias_names(self, pmu: Pmu) -> list[str]:
        vendor_names = {name.lower(): name for name in self.catalog.alias_names(pmu)}
        return list((vendor_names | pmu.alias_names).values())

    def counter_budget(self, pmu: Pmu) -> int | None:
        """How many general counters the PMU has, if the catalog says."""
        return self.catalog.counter_budget(pmu)

    def resolve_text(self, *lists: str) -> list[Event]:
        return self.resolve(parse_event_lists(lists))

    def resolve(self, specs: Iterable[Spec]) -> list[Event]:
        events: list[Event] = []
        for spec in specs:
            try:
                events += self.resolve_one(spec)
            except EventError as error:
                raise EventError(f"{spec.origin}{error}") from None
            refuse_too_many(len(events))
        return events

    def resolve_one(self, spec: Spec) -> list[Event]:
        found, modifiers = self._lookup(spec.text)
        modifiers += spec.group_modifiers
        if flags := modifier_flags(modifiers):
            found = [
                replace(event, encodings=tuple(replace(one, flags=flags) for one in event.encodings))
                for event in found
            ]
        return [replace(event, group=spec.group, weak="W" in modifiers) for event in found]

    def _lookup(self, text: str) -> tuple[list[Event], str]:
        """The events that one specification names, and its modifiers."""
        if text == "duration_time":  # perf counts it as an event; here every result has the run's length
            return [], ""
        if text.startswith("mem:"):
            return self._breakpoint(text)
        if match := re.fullmatch(r"([^/]+)/([^/]*)/:?(.*)", text):
            return self._with_terms(match[1], match[2], text, match[3]), match[3]
        name, colon, modifiers = text.partition(":")
        if not colon or not set(modifiers) - set(MODIFIERS) or name.lower() in generic.SPELLINGS:
            if events := self._named(name):
                return [replace(event, name=event.name + colon + modifiers) for event in events], modifiers
            raise UnknownName(lambda: self._explain_unknown(name))
        tracepoint, colon, modifiers = modifiers.partition(":")
        return self._tracepoints(name, tracepoint, colon + modifiers), modifiers

    def _named(self, name: str) -> list[Event]:
        if _is_glob(name):
            known = dict.fromkeys([*generic.USUAL, *self._every_alias_name()])
            matches = [one for one in known if fnmatch.fnmatchcase(one.lower(), name.lower())]
            return [event for one in matches if not _is_glob(one) for event in self._named(one)]
        if name.lower() in generic.SPELLINGS:
            return [self._generic(name, *generic.SPELLINGS[name.lower()], self.pmus.cores)]
        if match := re.fullmatch(r"r(?:0x)?([0-9a-fA-F]{1,16})", name):
            return [self._generic(name, abi.TYPE_RAW, int(match[1], 16), self.pmus.cores)]
        families = by_family(pmu for pmu in self.pmus if self.alias(pmu, name))
        if not families:
            places = [place for place, _ in self.catalog.events_named(name) if not place.compat]
            return [Event(name, (), why_missing=_no_such_pmu(place.pmu)) for place in places[:1]]
        return [
            self._on_units(name if len(families) == 1 else f"{family}/{name}/", units, [(name, None)])
            for family, units in families.items()
        ]

    def _generic(self, name: str, event_type: int, config: int, cores: list[Pmu]) -> Event:
        if event_type == abi.TYPE_SOFTWARE:
            unit = "ns" if config in generic.CLOCKS else ""
            return Event(name, (Encoding(self.pmus.software, event_type, config),), unit)
        if not cores:
            return Event(name, (), why_missing=NO_CORE_PMU)
        fixed = event_type == abi.TYPE_HARDWARE and config in generic.MAY_HAVE_FIXED_COUNTER
        if len(self.pmus.cores) == 1:
            encodings = [Encoding(cores[0], event_type, config, fixed=fixed)]
        elif event_type == abi.TYPE_RAW:
            encodings = [Encoding(pmu, pmu.type, config) for pmu in cores]
        else:
            encodings = [
                Encoding(pmu, event_type, config | pmu.type << abi.PMU_TYPE_SHIFT, fixed=fixed)
                for pmu in cores
            ]
        return Event(name, tuple(encodings))

    def _with_terms(self, pattern: str, term_text: str, text: str, modifiers: str) -> list[Event]:
        terms = parse_terms(term_text)
        label = dict(terms).get("name")
        terms = [term for term in terms if term[0] not in ("name", *_SAMPLING_TERMS)]
        units = self.pmus.matching(pattern)
        if not units:
            return self._without_pmu(pattern, terms, label or text)
        if len(terms) == 1 and _is_glob(terms[0][0]):
            names = dict.fromkeys(name for pmu in units for name in self.alias_names(pmu))
            matches = [name for name in names if fnmatch.fnmatchcase(name.lower(), terms[0][0].lower())]
            if not matches:
                raise EventError(
                    f"No event matches {text!r}. `pmuscope list {pattern}` shows those there are."
                )
            return [event for name in matches for event in self._lookup(f"{pattern}/{name}/{modifiers}")[0]]
        for name, value in terms:
            if value is None:  # a name that only some of the units know selects those
                units = [pmu for pmu in units if name in pmu.fields or self.alias(pmu, name)] or units
        families = by_family(units)
        return [
            self._on_units(
                (label or text) if len(families) == 1 else f"{family}/{term_text}/{modifiers}", same, terms
            )
            for family, same in families.items()
        ]

    def _without_pmu(self, word: str, terms: Terms, name: str) -> list[Event]:
        """Events written as word/terms/, where the word is an event or a PMU that this machine lacks."""
        if not terms and (events := self._named(word)):  # cycles/name=x/
            return [replace(event, name=name) for event in events]
        if families := by_family(pmu for pmu in self.pmus if self.alias(pmu, word)):  # UNC_X/thresh=1/
            return [self._on_units(name, units, [(word, None), *terms]) for units in families.values()]
        if word in ("cpu", "cpu_core", "cpu_atom") and not self.pmus.cores:
            return [Event(name, (), why_missing=NO_CORE_PMU)]
        if self.catalog.events_named(word) and (events := self._named(word)):
            return [replace(events[0], name=name)]
        known = {name for pmu in self.pmus for name in (pmu.name, pmu.family)}
        raise UnknownName(
            lambda: (
                f"This machine has no PMU named {word!r}.{suggestion(word, known)} "
                "`pmuscope list` shows them."
            )
        )

    def _on_units(self, name: str, units: list[Pmu], terms: Terms) -> Event:
        word = terms[0][0].lower() if len(terms) == 1 and terms[0][1] is None else ""
        if word in generic.SPELLINGS and not self.alias(units[0], word):
            event_type, config = generic.SPELLINGS[word]
            if units[0].is_core if event_type != abi.TYPE_SOFTWARE else units[0] is self.pmus.software:
                return self._generic(name, event_type, config, units)
        encoded = [self._encode(pmu, terms) for pmu in units]
        alias = encoded[0][1]
        if encoded[0][0].gpu_frequency:
            alias = replace(alias, unit="MHz", level=True)
        return Event(name, tuple(encoding for encoding, _ in encoded), alias.unit, alias.scale, alias.level)

    def _encode(self, pmu: Pmu, terms: Terms) -> tuple[Encoding, Alias]:
        alias = Alias("", "")
        values: dict[str, str | None] = {}
        for name, value in terms:
            spelling = value if name == "event" and value and not value[0].isdigit() else name
            if (spelling not in pmu.fields or spelling != name) and (found := self.alias(pmu, spelling)):
                alias = found
            elif (
                value is None
                and name not in pmu.fields
                and (raw := re.fullmatch(r"r(?:0x)?([0-9a-f]+)", name))
            ):
                values["config"] = f"0x{raw[1]}"
            else:
                values[name] = value
        words = dict.fromkeys(("config", "config1", "config2", "config3"), 0)
        for name, value in (dict(parse_terms(alias.terms)) | values).items():
            if name in _SAMPLING_TERMS:
                continue
            field = pmu.fields.get(name) or pmu.fields.get(name.lower())
            if field is None:
                known = [*pmu.fields, *self.alias_names(pmu)]
                raise EventError(
                    f"{pmu.name} has no event or term {name!r}.{suggestion(name, known)} "
                    f"Its terms are {', '.join(pmu.fields)}.{self.catalog.advice() if value is None else ''}"
                )
            if value == "?":
                raise EventError(f"{pmu.family}/{alias.name}/ needs a value for {name}. Add {name}=N.")
            number = 1 if value is None else parse_number(value)
            if number >> len(field.bits):
                largest = (1 << len(field.bits)) - 1
                raise EventError(f"{name}={value} is too large for {pmu.name}: the largest is {largest:#x}.")
            words[field.word] = words[field.word] & ~field.place(-1) | field.place(number)
        config, config1, config2, config3 = words.values()
        encoding = Encoding(pmu, pmu.type, config, config1, config2, config3)
        return replace(encoding, counters=alias.counters, fixed=alias.fixed), alias

    def _breakpoint(self, text: str) -> tuple[list[Event], str]:
        match = _BREAKPOINT.fullmatch(text)
        if not match or not match[1]:
            raise EventError(
                f"{text!r} is not a watchpoint. Write mem:ADDRESS[/LENGTH][:rwx], as in mem:0x4010/8:w."
            )
        address, access = parse_number(match[1]), sum(_ACCESS[letter] for letter in set(match[3] or "rw"))
        length = int(match[2] or (8 if access == abi.HW_BREAKPOINT_X else 4))
        if address >> 64 or not 1 <= length <= 8:
            raise EventError(f"{text!r} needs a 64-bit address and a length from 1 to 8.")
        encoding = Encoding(self.pmus.breakpoint, abi.TYPE_BREAKPOINT, 0, address, length, bp_type=access)
        return [Event(dict(parse_terms(match[4] or "")).get("name") or text, (encoding,))], match[5]

    def _tracepoints(self, system: str, name: str, suffix: str) -> list[Event]:
        if self._named(system) and not _is_glob(system):
            modifier_flags(name)  # raises: an event with a mistyped modifier
        written = f"{system}:{name}"
        if _is_glob(written):
            pairs = [
                (one, event)
                for one in fnmatch.filter(self.tracefs.systems, system)
                for event in fnmatch.filter(self.tracefs.names(one), name)
            ]
        else:
            pairs = [(system, name)]
        events = []
        for one, event in pairs:
            number = self.tracefs.id_of(one, event) or self.tracefs.id_of(one.lower(), event.lower())
            if number is not None:
                encoding = Encoding(self.pmus.tracepoint, abi.TYPE_TRACEPOINT, number)
                events.append(Event(f"{one}:{event}{suffix}", (encoding,)))
        if not events:
            hint = suggestion(written, self.tracefs.all_names())
            raise EventError(f"Unknown event {written!r}: no tracepoint matches.{hint}")
        return events

    def _every_alias_name(self) -> list[str]:
        return [
            name
            for units in by_family(self.pmus).values()
            for pmu in units[:4]
            for name in self.alias_names(pmu)
        ]

    def _explain_unknown(self, name: str) -> str:
        hint = suggestion(name, [*generic.USUAL, *self._every_alias_name()])
        if not hint:
            try:
                tracepoints = {full.partition(":")[2]: full for full in self.tracefs.all_names()}
                hint = f" Did you mean {tracepoints[name]}?" if name in tracepoints else ""
            except AccessError:
                pass
        advice = self.catalog.advice()
        return f"Unknown event {name!r}.{hint} `pmuscope list` shows this machine's events.{advice}"


def _no_such_pmu(name: str) -> str:
    return NO_CORE_PMU if name.startswith(CORE) else f"this machine has no {name} PMU"


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")
