"""How GPU events are written: FAMILY/NAME/ for the first GPU, FAMILY1/NAME/ for the next, FAMILY_CHIP/NAME/ by chip."""

import fnmatch
import re
from collections.abc import Iterable

from pmuscope.errors import EventError


def split_name(text: str) -> tuple[str, str]:
    """What comes before the first slash, and what follows it."""
    pmu, _, name = text.partition("/")
    return pmu, name.removesuffix("/").strip()


def names_by_pmu(texts: Iterable[str]) -> dict[str, list[str]]:
    """The names asked of each GPU. One pair of slashes may hold several, with commas between."""
    names: dict[str, list[str]] = {}
    for pmu, inside in map(split_name, texts):
        names.setdefault(pmu, []).extend(name.strip() for name in inside.split(","))
    return names


def names_gpu(family: str, pmu: str) -> re.Match[str] | None:
    return re.fullmatch(rf"{family}(?:([0-9]{{1,4}})|_(\w+))?", pmu.lower())


def chooser(family: str, pmu: str) -> int | str | None:
    """The GPU's index or its chip, if `pmu` gives one."""
    if not (match := names_gpu(family, pmu)):
        raise EventError(
            f"{pmu!r} names no GPU. Write {family}, {family}1 for the second GPU, or {family}_CHIP."
        )
    return int(match[1]) if match[1] else match[2]


def is_glob(text: str) -> bool:
    return bool(set(text) & set("*?["))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a glob matches, or that contain plain text, in either case."""
    glob = pattern.lower() if is_glob(pattern) else f"*{pattern.lower()}*"
    return [name for name in names if fnmatch.fnmatchcase(name.lower(), glob)]


def row(name: str, kind: str, pmu: str, unit: str, description: str) -> dict[str, str]:
    """A line of `pmuscope list`."""
    return {"name": name, "kind": kind, "pmu": pmu, "unit": unit, "description": description}
