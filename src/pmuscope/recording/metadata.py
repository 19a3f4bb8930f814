"""A recording's layout and health as JSON: all of it in the header, and with each batch what has changed."""

import dataclasses
import json
import math
from typing import Any

from pmuscope.recording.layout import EventInfo, Health, Layout, MetricInfo

_TABLES = ("events", "sets", "channels", "metrics")
_JSON_TYPES: dict[Any, Any] = {float: int | float, list[str]: list}  # where they are not the fields' own


class LayoutJournal:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._told: dict[str, Any] = dict.fromkeys(_TABLES, 0)

    def update(self) -> dict[str, Any]:
        """New rows of each table, and the other fields that have changed."""
        update: dict[str, Any] = {}
        for name in _TABLES:
            table = getattr(self._layout, name)
            if rows := table[self._told[name] :]:
                update[name] = [vars(row) if dataclasses.is_dataclass(row) else row for row in rows]
                self._told[name] = len(table)
        for name in ("start_ns", "wall_start_ns", "topology", "about"):
            value = getattr(self._layout, name)
            if self._told.get(name) != value:
                update[name] = self._told[name] = dict(value) if isinstance(value, dict) else value
        return update


def parse_update(text: bytes) -> Any:
    """A name from the command line may not have been UTF-8, and Arrow holds nothing else."""
    update = json.loads(text)
    if b"\\ud" in text.lower():
        return json.loads(json.dumps(update, ensure_ascii=False).encode(errors="replace"))
    return update


def apply_update(update: Any, layout: Layout, health: Health) -> None:
    """The reverse of LayoutJournal.update. Raises ValueError if the JSON is not of that form."""
    try:
        layout.events += [_record(EventInfo, row) for row in update.get("events", ())]
        layout.metrics += [_record(MetricInfo, row) for row in update.get("metrics", ())]
        layout.channels += [_keys(row) for row in update.get("channels", ())]
        for events in update.get("sets", ()):
            _require(
                events and all(type(event) is int and 0 <= event < len(layout.events) for event in events)
            )
            layout.add_set(events)
        layout.topology |= {int(cpu): _keys(keys) for cpu, keys in update.get("topology", {}).items()}
        layout.about |= update.get("about", {})
        for name in ("start_ns", "wall_start_ns"):
            if update.get(name) is not None:
                _require(type(update[name]) is int and abs(update[name]) < 1 << 63)
                setattr(layout, name, update[name])
        if "health" in update:
            vars(health).update(vars(_record(Health, update["health"])))
            _require(all(isinstance(note, str) for note in health.notes))
    except (TypeError, AttributeError) as error:
        raise ValueError("its description is malformed") from error


def _record[Record: (EventInfo, MetricInfo, Health)](kind: type[Record], row: dict[str, Any]) -> Record:
    """Fields that this release does not know are left out."""
    fields = [field for field in dataclasses.fields(kind) if field.name in row]
    _require(all(isinstance(row[field.name], _JSON_TYPES.get(field.type, field.type)) for field in fields))
    numbers = [row[field.name] for field in fields if isinstance(row[field.name], int | float)]
    _require(all(abs(one) < (1 << 63 if isinstance(one, int) else math.inf) for one in numbers))
    return kind(**{field.name: row[field.name] for field in fields})


def _keys(row: dict[str, Any]) -> dict[str, int | str]:
    _require(
        all(isinstance(value, str) or (type(value) is int and abs(value) < 1 << 63) for value in row.values())
    )
    return row


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("its description is malformed")
