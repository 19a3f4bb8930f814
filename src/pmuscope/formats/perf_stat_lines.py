"""The lines of `perf stat -x` and `perf stat -j`, as columns.

Neither form suits an ordinary parser. perf quotes nothing, so `cpu/event=1,umask=2/` spans fields; it
follows the locale, so numbers may have decimal commas; and counts are mixed with the command's own output.
"""

import collections
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmuscope.errors import FormatError

_CHUNK_BYTES = 1 << 22
_LONGEST_LINE = 4096
_LINES_BEFORE_COUNTS = 100_000
_NUMBER = r"\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"
_VALUE = rf"<not [a-z]+>|{_NUMBER}"
_JSON_KEYS = {
    "time": "interval",
    "value": "counter-value",
    "unit": "unit",
    "event": "event",
    "running": "event-runtime",
    "share": "pcnt-running",
    "cgroup": "cgroup",
    "cpus": "aggregate-number",
    "place": "cpu|core|cache|cluster|die|socket|node|thread",
}
_NUMBERS = ("time", "value", "running", "share", "cpus")
_NO_COUNT = -1.0
UNSUPPORTED = -2.0


@dataclass
class Lines:
    """A row per count. Text columns are indexes into `texts`."""

    numbers: dict[str, Any] = field(default_factory=dict)  # NaN where absent; a value below 0 is no count
    codes: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)
    separator: str | None = None  # None for JSON
    runs: int = 0  # headers seen
    ignored: int = 0  # lines that were neither counts nor anything else that perf writes
    first_ignored: int = 0


def read_lines(path: str) -> Lines:
    lines = Lines()
    patterns: list[str] = []
    tables, before = [], 0
    for chunk in _chunks(path):
        patterns = patterns or _choose_patterns(chunk, lines)
        if not patterns and before > _LINES_BEFORE_COUNTS:
            break
        if lines.separator is not None:
            chunk = pc.replace_substring(chunk, '"', "")  # added by spreadsheets
        is_count = np.zeros(len(chunk), bool)
        if patterns:
            table, is_count = _extract(chunk, patterns)
            tables.append(table)
        _account_for_others(chunk.filter(~is_count), np.flatnonzero(~is_count) + before + 1, lines)
        before += len(chunk)
    if not any(map(len, tables)):
        raise FormatError(
            f"{path} has no counts as `perf stat -x,` or `perf stat -j` prints them. Use one of those."
        )
    table = pa.concat_tables(tables).unify_dictionaries().combine_chunks()
    for name in _JSON_KEYS:
        column = table[name].chunk(0) if name in table.column_names else None
        if name in _NUMBERS:
            lines.numbers[name] = np.full(len(table), np.nan) if column is None else column.to_numpy(False)
        else:
            lines.codes[name] = (
                np.zeros(len(table), np.int32) if column is None else column.indices.to_numpy()
            )
            lines.texts[name] = [""] if column is None else column.dictionary.to_pylist()
    return lines


def _chunks(path: str) -> Iterator[pa.Array]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        while text := file.read(_CHUNK_BYTES) + file.readline(_LONGEST_LINE):
            yield pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten()


def _choose_patterns(chunk: pa.Array, lines: Lines) -> list[str]:
    """The first lines with counts show the form, the separator, and whether there are times and places."""
    could_be = pc.match_substring_regex(chunk, r'"counter-value"|\d\D{1,8}(100|\d\d?[.,]\d)')
    sample = chunk.filter(pc.and_(could_be, pc.less(pc.utf8_length(chunk), _LONGEST_LINE))).slice(0, 1000)
    for line in sample.to_pylist():
        if '"counter-value"' in line and '"event"' in line:
            return [
                _json_pattern(name, keys)
                for name, keys in _JSON_KEYS.items()
                if re.search(f'"({keys})" *:', line)
            ]
    sample = pc.replace_substring(sample, '"', "")
    separators = collections.Counter(one for line in sample.to_pylist() for one in _separators(line))
    shapes = [
        (separator, _csv_pattern(separator, timed, placed))
        for separator, _ in separators.most_common(3)
        for timed, placed in itertools.product((True, False), repeat=2)
    ]
    matched = [pc.sum(pc.match_substring_regex(sample, pattern)).as_py() for _, pattern in shapes]
    # Fewer columns may also fit lines that have more, so take the fullest shape that fits most.
    for (separator, pattern), count in zip(shapes, matched, strict=True):
        if count and 2 * count >= max(matched):
            lines.separator = separator
            return [pattern]
    return []


def _separators(line: str) -> Iterator[str]:
    """The text on both sides of what may be the run time, where the share of time running follows."""
    for match in re.finditer(r"(?<!\d)\d+(?=(\D{1,8})(?:100|\d\d?[.,]\d\d?)(?!\d))", line):
        if line.endswith(match[1], 0, match.start()):
            yield match[1]


def _csv_pattern(separator: str, timed: bool, placed: bool) -> str:
    gap = _escaped(separator)
    decimal = r"\." if separator == "," else "[.,]"
    time = rf"(?P<time>\d+{decimal}\d+){gap}" if timed else ""
    area = rf"(?P<area>S\d+(?:-[A-Z]+-?\d+)*|N\d+){gap}(?P<cpus>\d+)"
    place = rf"(?:{area}|(?P<place>CPU\d+|S\d+(?:-[A-Z]+\d+)+|\S.*?-\d+)){gap}" if placed else ""
    unit = rf"(?:[^\d<{gap}][^{gap}]*)??" if len(separator) == 1 else r"|[^\d<].*?"
    return (
        rf"^ *{time}{place}(?P<value>{_VALUE}){gap}(?P<unit>{unit}){gap}(?P<event>[^\s,;].*?){gap}"
        rf"(?:\d+[.,]\d+%{gap})?(?P<running>\d+){gap}(?P<share>\d+(?:,\d\d|{decimal}\d+)?)(?:{gap}|\s*$)"
    )


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _json_pattern(name: str, keys: str) -> str:
    if name in _NUMBERS:
        return rf'"(?:{keys})" *: *"?(?P<{name}>{_VALUE})'
    return rf'"(?:{keys})" *: *"(?P<{name}>.*?)" *[,}}]'


def _extract(chunk: pa.Array, patterns: list[str]) -> tuple[pa.Table, Any]:
    """The counts of a chunk, and which of its lines they were."""
    matches = [pc.extract_regex(chunk, pattern) for pattern in patterns]
    is_count = np.logical_and.reduce([match.is_valid().to_numpy(False) for match in matches])
    columns = {one.name: match.field(one.name).filter(is_count) for match in matches for one in match.type}
    if "area" in columns:
        columns["place"] = pc.binary_join_element_wise(columns.pop("area"), columns["place"], "")
    for name, column in columns.items():
        columns[name] = _to_numbers(column) if name in _NUMBERS else column.dictionary_encode()
    return pa.table(columns), is_count


def _to_numbers(column: pa.Array) -> pa.Array:
    column = pc.if_else(pc.equal(column, "<not supported>"), str(UNSUPPORTED), column)
    column = pc.if_else(pc.or_(pc.starts_with(column, "<"), pc.equal(column, "")), str(_NO_COUNT), column)
    return pc.replace_substring(column, ",", ".").cast(pa.float64())


def _account_for_others(others: pa.Array, line_numbers: Any, lines: Lines) -> None:
    lines.runs += pc.sum(pc.starts_with(others, "# started on"), min_count=0).as_py()
    # Comments, empty rows, further metrics of the row above, and --summary, which repeats the counts.
    empty_fields = f"|{_escaped(lines.separator * 3)}" if lines.separator else '|"metric-value"'
    expected = pc.match_substring_regex(others, rf"^\W*$|^#|^\s*summary\b{empty_fields}").to_numpy(False)
    lines.ignored += int((~expected).sum())
    if lines.ignored and not lines.first_ignored:
        lines.first_ignored = int(line_numbers[~expected][0])
