"""Looking up vendors' events and metrics in the index that `pmuscope catalog add` builds."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
lazy import sqlite3
lazy import weakref

from pmuscope.errors import FormatError
from pmuscope.events.catalog_cpuid import cpu_id_matches
from pmuscope.events.pmus import Alias, Pmu
from pmuscope.files import cache_directory

CORE = "cpu"  # the PMU of an entry that names none
ANY_MODEL = ""  # the model of entries that go by a PMU's identifier instead of by the CPU id


def index_path() -> str:
    """The index is an SQLite file. Its name changes with its tables."""
    return os.path.join(cache_directory(), "catalog-1.sqlite")


class Place(NamedTuple):
    """Which PMUs an entry is for."""

    model: str
    pmu: str  # CORE, a family or a PMU's name
    compat: str  # an expression for the PMU's identifier, or empty


class CatalogMetric(NamedTuple):
    name: str
    formula: str
    scale: float = 1.0
    unit: str = ""
    groups: str = ""  # separated by ";"
    grouping: str = ""  # its MetricConstraint
    description: str = ""


class Catalog:
    """The entries for one machine. It is empty if no catalog has been added."""

    def __init__(self, cpu_id: str, core_ids: Mapping[str, str] | None = None) -> None:
        """`core_ids` has the id of each core PMU's CPUs, which differ on big.LITTLE machines."""
        self.cpu_id = cpu_id
        self._core_ids = core_ids or {}
        self._events: dict[str, list[tuple[Place, Alias]]] = {}

    @cached_property
    def source(self) -> str | None:
        """Where the catalog came from, or None if there is none."""
        return next((row[0] for row in self._select("SELECT source FROM about")), None)

    @cached_property
    def models(self) -> dict[str, str]:
        """The catalog's directory for each of the machine's CPU ids that it knows."""
        rows = self._select("SELECT pattern, model FROM models ORDER BY rowid")
        found = {
            cpu_id: next((model for pattern, model in rows if cpu_id_matches(pattern, cpu_id)), None)
            for cpu_id in dict.fromkeys([self.cpu_id, *self._core_ids.values()])
        }
        return {cpu_id: model for cpu_id, model in found.items() if model}

    def advice(self) -> str:
        """Why a vendor's name may be unknown, as a sentence, or nothing if the catalog knows this CPU."""
        if self.source is None:
            return " Vendors' names need a catalog: run `pmuscope catalog add`."
        if self.models:
            return ""
        if not self.cpu_id:
            return " The CPU's model is unknown: set PERF_CPUID, as in PERF_CPUID=GenuineIntel-6-8F-4."
        return f" The catalog lacks this CPU, {self.cpu_id}: give `pmuscope catalog add` a newer kernel's."

    def events_named(self, name: str) -> list[tuple[Place, Alias]]:
        """Every entry with this name, whether or not the machine has its PMU."""
        key = name.lower()
        if key not in self._events:
            columns = "name, terms, unit, scale, counters, fixed, description"
            self._events[key] = [
                (place, Alias(name, terms, unit, scale, False, _counter_set(counters), bool(fixed), text))
                for place, (name, terms, unit, scale, counters, fixed, text) in self._entries(
                    "events", columns, key
                )
            ]
        return self._events[key]

    def alias(self, pmu: Pmu, name: str) -> Alias | None:
        return next((alias for place, alias in self.events_named(name) if self.is_for(place, pmu)), None)

    def alias_names(self, pmu: Pmu) -> list[str]:
        return [name for place, names in self._names.items() if self.is_for(place, pmu) for name in names]

    def metrics(self) -> list[tuple[Place, CatalogMetric]]:
        columns = ", ".join(f'"{field}"' for field in CatalogMetric._fields)
        return [(place, CatalogMetric(*row)) for place, row in self._entries("metrics", columns)]

    def counter_budget(self, pmu: Pmu) -> int | None:
        return next((count for place, (count,) in self._budgets if self.is_for(place, pmu)), None)

    def is_for(self, place: Place, pmu: Pmu) -> bool:
        if pmu.is_core:
            model = self.models.get(self._core_ids.get(pmu.name, self.cpu_id))
            return place.pmu in (CORE, pmu.name) and place.model == model
        if place.pmu not in (pmu.name, pmu.family, pmu.name.rstrip("0123456789")):
            return False
        return not place.compat or bool(re.fullmatch(place.compat, pmu.identifier or ""))

    @cached_property
    def _names(self) -> dict[Place, list[str]]:
        names: dict[Place, list[str]] = {}
        for place, (name,) in self._entries("events", "name"):
            names.setdefault(place, []).append(name)
        return names

    @cached_property
    def _budgets(self) -> list[tuple[Place, list[Any]]]:
        return self._entries("budgets", "counters")

    def _entries(self, table: str, columns: str, key: str | None = None) -> list[tuple[Place, list[Any]]]:
        models = [ANY_MODEL, *self.models.values()]
        condition = f"model IN ({', '.join('?' * len(models))})" + ("" if key is None else " AND key = ?")
        query = f"SELECT model, pmu, compat, {columns} FROM {table} WHERE {condition} ORDER BY rowid"
        rows = self._select(query, *models, *([] if key is None else [key]))
        return [(Place(model, pmu, compat), rest) for model, pmu, compat, *rest in rows]

    def _select(self, query: str, *values: str) -> list[Any]:
        if not self._exists:
            return []
        try:
            return self._index.execute(query, values).fetchall()
        except UnicodeEncodeError:
            return []  # a name that is not even text
        except sqlite3.Error as error:
            raise FormatError(
                f"The catalog {index_path()} cannot be read: {error}. Run `pmuscope catalog add` again."
            ) from None

    @cached_property
    def _exists(self) -> bool:
        return os.path.isfile(index_path())

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect(index_path(), check_same_thread=False)
        weakref.finalize(self, index.close)
        return index


def _counter_set(mask: int) -> frozenset[int] | None:
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1) or None
