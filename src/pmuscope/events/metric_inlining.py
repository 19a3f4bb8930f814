"""Making a metric complete in itself: other metrics and facts about the machine are written into it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pmuscope.errors import EventError, PmuscopeError, suggestion
from pmuscope.events.catalog import Catalog
from pmuscope.events.catalog_cpuid import cpu_id_matches
from pmuscope.events.formula import Expression, Formula, Leaf, quote_name
from pmuscope.events.metric_definitions import Definition, Definitions, Request
from pmuscope.events.metric_scope import SCOPE_LITERALS
from pmuscope.recording.layout import MetricInfo

DURATION = "duration_time"
_DEEPEST_CHAIN = 50
_LACKING = "\0"  # begins the stand-in for what is unavailable, which matters only if it survives folding
# Sysfs does not give the rate of the TSC, so it is measured.
_TSC_HZ = Definition("#system_tsc_freq", r"1e9 * msr@tsc@ / cpu\-clock", "built-in")
_AS_ON_COMMAND_LINE = re.compile(
    r"(?<![\w.:@\\#])(?:(\w+@[^@\s]+@\w*)|[A-Za-z][\w.:]*(?:/[\w.=,-]+/[ukh]*|(?:-[\w.:]+)+))"
)


class Operand(NamedTuple):
    """An event that counts what a formula asks for."""

    name: str
    scale: float  # of its values as they are shown
    wanted_scale: float  # of the event as the formula spells it
    units_are_known: bool = True  # its channels tell its PMUs apart


class Surroundings(Protocol):
    """A machine, or a recording."""

    catalog: Catalog

    def operands(self, name: str, definition: Definition) -> list[Operand]:
        """The events that add up to `name`. Raises EventError if there are none."""

    def literal(self, name: str, definition: Definition) -> float | None: ...

    def per_package(self, key: str, event_names: Sequence[str]) -> float | None:
        """The cores or CPUs in a package, if the events are all uncore and so have none of their own."""

    def advice(self) -> str:
        """A sentence on why a vendor's name may be unknown, or nothing."""

    def explain(self, metric: str, lacking: dict[str, EventError]) -> str:
        """Why the metric cannot be had, and what to do."""


@dataclass(frozen=True)
class Inlined:
    info: MetricInfo
    definition: Definition
    events: tuple[str, ...] = ()


class Inliner:
    def __init__(self, definitions: Definitions, surroundings: Surroundings) -> None:
        self._definitions = definitions
        self._surroundings = surroundings
        self._done: dict[Definition, Expression] = {}
        self._chain: list[Definition] = []
        self._errors: dict[str, EventError] = {}

    def select(self, requests: Sequence[Request]) -> list[Inlined]:
        """The metrics asked for, each once. A group needs only some of its members to be available."""
        chosen: dict[str, Inlined] = {}
        for request in requests:
            try:
                for metric in self._select(request.name):
                    chosen.setdefault(metric.info.name.lower(), metric)
            except EventError as error:
                raise EventError(f"{request.line}{error}") from None
        return list(chosen.values())

    def lacking(self, definition: Definition) -> dict[str, EventError]:
        names = self._expand(definition).names
        return {name[1:]: self._errors[name] for name in names if name.startswith(_LACKING)}

    def _select(self, text: str) -> Iterator[Inlined]:
        named = self._definitions.named(text)
        if named and (named[0].origin != "built-in" or text.lower() not in self._definitions.groups):
            wanted = [(text, self._best(named))]
        else:
            members = self._definitions.members(text)
            wanted = [(name, self._best(self._definitions.named(name))) for name in members]
        if not wanted:
            raise EventError(
                f"Unknown metric {text[:80]!r}.{suggestion(text, self._definitions.all_names())} "
                "`pmuscope list` shows them, and -M name=formula defines one." + self._surroundings.advice()
            )
        if all(self.lacking(one) for _, definitions in wanted for one in definitions):
            raise EventError(self._surroundings.explain(text, self.lacking(wanted[0][1][0])))
        for name, definitions in wanted:
            for one in definitions:
                yield self._finish(name if name.endswith("/") or not one.on_cores else one.full_name, one)

    def _best(self, candidates: list[Definition]) -> list[Definition]:
        """The first definition that is available, or on hybrid machines one for each type of core."""
        best: dict[str, Definition] = {}
        for one in candidates:
            if not self.lacking(one):
                if not one.on_cores:
                    return list(best.values()) or [one]
                best.setdefault(one.pmu, one)
        return list(best.values()) or candidates[:1]

    def _finish(self, name: str, definition: Definition) -> Inlined:
        if lacking := self.lacking(definition):
            note = f"needs {', '.join(lacking)}"
            return Inlined(MetricInfo(name, "NaN", definition.unit, note=note), definition)
        expression = self._expand(definition)
        events = tuple(one for one in expression.names if one != DURATION)
        text = expression.text
        if "#num_c" in text or "source_count" in text:
            formula = Formula(text)
            # Analysis counts the units of those events whose values the formula uses.
            unused = "".join(f" + 0 * {quote_name(one)}" for one in events if one not in formula.names)
            text = Formula(f"({text}){unused}").rewrite(lambda leaf: self._by_package(leaf, events)).text
        return Inlined(MetricInfo(name, text, definition.unit, definition.scale), definition, events)

    def _by_package(self, leaf: Leaf, events: Sequence[str]) -> Expression:
        key = SCOPE_LITERALS.get(leaf.name) if leaf.kind == "literal" else None
        if key in ("core", "cpu") and (count := self._surroundings.per_package(key, events)):
            return Formula(f"{count} * #num_packages").rewrite(Expression.of)
        return Expression.of(leaf)

    def _expand(self, definition: Definition) -> Expression:
        if definition not in self._done:
            if definition in self._chain:
                loop = " -> ".join(one.name for one in [*self._chain, definition])
                raise EventError(f"The metric {definition.name!r} depends on itself: {loop}. Break the loop.")
            if len(self._chain) >= _DEEPEST_CHAIN:
                raise EventError(f"Metrics build on each other beyond the limit of {_DEEPEST_CHAIN} levels.")
            text = self._escape_events(definition) if definition.origin == "user" else definition.formula
            self._chain.append(definition)
            self._done[definition] = Formula(text).rewrite(lambda leaf: self._replace(leaf, definition))
            self._chain.pop()
        return self._done[definition]

    def _escape_events(self, definition: Definition) -> str:
        """Let users write page-faults and msr/tsc/ as they do for -e. No subtraction or division reads so."""
        text, pieces, at = definition.formula, [], 0
        while match := _AS_ON_COMMAND_LINE.search(text, at):
            if match[1]:
                pieces += [text[at : match.start()], re.sub(r"(?<!\\)[-,=*]", r"\\\g<0>", match[1])]
                at = match.end()
                continue
            ends = [dash.start() for dash in re.finditer("[-/]", match[0][:200])]
            prefixes = [match[0], *(match[0][:end] for end in reversed(ends[1:]))]
            name = next((one for one in prefixes if self._is_known(one, definition)), match[0][: ends[0]])
            pieces += [text[at : match.start()], quote_name(name)]
            at = match.start() + len(name)
        return "".join([*pieces, text[at:]])

    def _is_known(self, name: str, definition: Definition) -> bool:
        try:
            return bool(self._definitions.named(name) or self._surroundings.operands(name, definition))
        except PmuscopeError:
            return False

    def _replace(self, leaf: Leaf, definition: Definition) -> Expression:
        if leaf.kind == "literal":
            return self._literal(leaf, definition)
        if leaf.kind == "strcmp_cpuid_str":
            return Expression.constant(cpu_id_matches(leaf.name, self._surroundings.catalog.cpu_id))
        if leaf.kind == "name" and leaf.name == DURATION:
            return Expression.of(leaf)
        if leaf.kind == "name" and (others := self._referred_to(leaf.name, definition)):
            return self._expand(self._best(others)[0])
        try:
            operands = self._surroundings.operands(leaf.name, definition)
        except EventError as error:
            return Expression.constant(0) if leaf.kind == "has_event" else self._lack(leaf.name, error)
        if leaf.kind == "has_event":
            return Expression.constant(1)
        if leaf.kind == "source_count":
            if not all(one.units_are_known for one in operands):
                return self._lack(leaf.key, EventError("perf added the units up. Give it --no-merge."))
            return Expression.total([Expression.of(Leaf(leaf.kind, one.name)) for one in operands])
        # Vendors' formulas are over raw counts. A user's are over the values that the tables show.
        is_raw = definition.origin in ("catalog", "built-in")
        factors = {one.name: (1 if is_raw else one.wanted_scale) / (one.scale or 1) for one in operands}
        return Expression.total([Expression.of(Leaf("name", name)).times(by) for name, by in factors.items()])

    def _referred_to(self, name: str, definition: Definition) -> list[Definition]:
        """The metrics that a name in a formula may mean. Its own name means the event of that name."""
        if name.lower() == definition.name.lower() or definition.origin == "recording":
            return []
        if definition.origin == "user":
            others = self._definitions.named(name)
            cores = [one.full_name for one in self._best(others) if one.on_cores]
            if len(cores) > 1:
                raise EventError(f"{name} differs by type of core. Write {' or '.join(cores)}.")
            return others
        others = [
            one for one in self._definitions.by_name.get(name.lower(), ()) if one.origin == definition.origin
        ]
        return [one for one in others if one.pmu == definition.pmu] or [
            one for one in others if not one.on_cores
        ]

    def _literal(self, leaf: Leaf, definition: Definition) -> Expression:
        if leaf.name in SCOPE_LITERALS:
            return Expression.of(leaf)
        if leaf.name == _TSC_HZ.name:
            return self._expand(_TSC_HZ)
        value = self._surroundings.literal(leaf.name, definition)
        if value is None:
            return self._lack(
                leaf.name, EventError(f"The value of {leaf.name} is not known. Write a number.")
            )
        return Expression.constant(value)

    def _lack(self, name: str, error: EventError) -> Expression:
        self._errors[_LACKING + name] = error
        return Expression("NaN", (_LACKING + name,))
