"""Intel's top-down events, which the kernel accepts only in a group that `slots` leads."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from pmuscope.events.model import Encoding, Event
from pmuscope.events.resolver import Resolver

_SLOTS = 0x0400
_TOPDOWN = range(0x8000, 0x8800, 0x100)  # event 0 with umask 0x80 to 0x87: the fields of PERF_METRICS


def lead_topdown_with_slots(events: Sequence[Event], resolver: Resolver) -> list[Event]:
    """Put topdown-* events in one group with `slots`, which is added, hidden, where it is absent.

    A {group} that the user wrote stays a group of its own, as do events with other modifiers, and repeats.
    """
    result = list(events)
    followers: dict[Hashable, list[int]] = {}
    leaders: dict[Hashable, int] = {}
    for index, event in enumerate(events):
        if encoding := next(filter(_is_topdown, event.encodings), None):
            key: Hashable = encoding.flags if event.group is None or event.weak else event.group
            if encoding.config == _SLOTS:
                leaders.setdefault(key, index)
                result[index] = _dedicated(event)
                continue
            while any(encoding.config == _code(events[other]).config for other in followers.get(key, ())):
                key = (key, "again")  # each field can be in a group only once
            followers.setdefault(key, []).append(index)
    last_number = max((event.group or 0 for event in events), default=0)
    for number, (key, indexes) in enumerate(followers.items(), last_number + 1):
        if key not in leaders:
            first = _code(events[indexes[0]])
            name = "slots" if len(resolver.pmus.cores) == 1 else f"{first.pmu.name}/slots/"
            while any(event.name == name for event in result):
                name += "'"
            leaders[key] = len(result)
            result.append(
                Event(name, (Encoding(first.pmu, first.type, _SLOTS, flags=first.flags),), hidden=True)
            )
        for index in (leaders[key], *indexes):
            event = _dedicated(result[index], leads=index == leaders[key])
            result[index] = replace(event, group=key if isinstance(key, int) else number, weak=False)
    return result


def _is_topdown(encoding: Encoding) -> bool:
    pmu = encoding.pmu
    is_special = encoding.config == _SLOTS or encoding.config in _TOPDOWN
    return is_special and pmu.is_core and encoding.type == pmu.type and "slots" in pmu.alias_names


def _code(event: Event) -> Encoding:
    return next(filter(_is_topdown, event.encodings))


def _dedicated(event: Event, leads: bool = False) -> Event:
    encodings = (
        replace(one, fixed=True, leads=leads) if _is_topdown(one) else one for one in event.encodings
    )
    return replace(event, encodings=tuple(encodings))
