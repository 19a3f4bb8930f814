"""A trace's blocks and its decoded counts, as JSON and as text."""

from collections import Counter
from typing import Any

from pmuscope.durations import SECOND
from pmuscope.linux import abi
from pmuscope.trace.model import Trace
from pmuscope.trace.profile import COUNTS, Profile, Row
from pmuscope.views.text import format_table
from pmuscope.views.trace_capture import Described, counted, format_bytes, format_facts

_FLAGS = {
    abi.AUX_FLAG_TRUNCATED: "truncated",
    abi.AUX_FLAG_OVERWRITE: "overwrite",
    abi.AUX_FLAG_PARTIAL: "partial",
    abi.AUX_FLAG_COLLISION: "collision",
}
_UNDECODABLE = {
    "unsynced_bytes": "before a sync point",
    "no_code_bytes": "in code that could not be read",
    "unattributed_bytes": "from no known source",
    "crash_bytes": "on which OpenCSD crashed",
}
_MOST_REASONS = 8


def describe_blocks(trace: Trace) -> Described:
    blocks, everywhere = trace.split.blocks, Counter[int | None]()
    rows: list[Row] = []
    offsets = trace.split.extents["file_offset"][blocks["first_extent"]].tolist()
    columns = blocks[["time_ns", "cpu", "tid", "size", "flags", "framed", "listed"]].tolist()
    for (*place, size, flags, framed, listed), offset, sources in zip(
        columns, offsets, trace.bytes_by_trace_id(), strict=True
    ):
        everywhere.update(sources)
        rows.append(
            {
                name: None if value < 0 else value
                for name, value in zip(("time_ns", "cpu", "tid"), place, strict=True)
            }
            | {"file_offset": offset, "bytes": size, "format": "framed" if framed else "raw"}
            | {"flags": [name for bit, name in _FLAGS.items() if flags & bit] + ["unlisted"] * (not listed)}
            | {"sources": _sources(sources)}
        )
    return {
        "path": trace.path,
        "kind": trace.kind,
        "bytes": int(blocks["size"].sum()),
        "truncated": sum("truncated" in row["flags"] for row in rows) + trace.split.empty_losses,
        "missing_bytes": trace.split.missing_bytes,
        "sources": _sources(everywhere),
        "notes": trace.problems,
        "blocks": rows,
    }


def _sources(sizes: dict[int | None, int]) -> list[Row]:
    return [
        {"trace_id": key, "bytes": sizes[key]} for key in sorted(sizes, key=lambda key: (key is None, key))
    ]


def _format_sources(sources: list[Row]) -> str:
    if all(source["trace_id"] is None for source in sources):
        return ""
    return " ".join(f"{_format_id(source['trace_id'])}:{source['bytes']}" for source in sources)


def _format_id(trace_id: int | None) -> str:
    return "?" if trace_id is None else f"{trace_id:#04x}"


def format_blocks(described: Described) -> str:
    rows = [
        (
            number,
            None if row["time_ns"] is None else f"{row['time_ns'] / SECOND:.6f}",
            *(row["cpu"], row["tid"], f"{row['bytes']:,}", row["format"], ",".join(row["flags"])),
            _format_sources(row["sources"]),
        )
        for number, row in enumerate(described["blocks"])
    ]
    headers = ("block", "ended", "cpu", "tid", "bytes", "format", "flags", "bytes by trace id")
    facts = {
        "trace": f"{described['kind']}, {format_bytes(described['bytes'])} in {counted(len(rows), 'block')}",
        "by trace id": _format_sources(described["sources"]),
        "truncated": counted(described["truncated"], "time"),
        **_missing(described),
    }
    summary = format_facts({label: text for label, text in facts.items() if text}, described["notes"])
    return _paragraphs(format_table(headers, rows, right=headers[:5]), summary)


def _missing(described: Described) -> dict[str, str]:
    size = described["missing_bytes"]
    return {"missing": f"{format_bytes(size)} that the kernel announced, but the file lacks"} if size else {}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def describe_profile(profile: Profile) -> Described:
    tables = {"sources": profile.sources, "binaries": profile.binaries, "functions": profile.functions}
    return {**profile.totals(), **tables, "notes": profile.trace.problems}


def format_profile(described: Described, top: int) -> str:
    named = any(row["function"] for row in described["functions"])
    functions = described["functions"][: top or None] if named else []
    sources = [
        row | {"source": f"{row['source']} ({_format_id(row['trace_id'])}, {row['protocol']})"}
        for row in described["sources"]
        if row["instructions"]
    ]
    return _paragraphs(
        _counts_table(
            [row | {"function": row["function"] or "?"} for row in functions], described, "function", "binary"
        ),
        _counts_table([row for row in described["binaries"] if row["ranges"]], described, "binary"),
        _counts_table(sources if len(sources) > 1 else [], described, "source"),
        format_facts(_profile_facts(described), _profile_notes(described, len(functions) if named else None)),
    )


def _counts_table(rows: list[Row], totals: Described, *names: str) -> str:
    cells: list[list[Any]] = [
        [
            f"{row['instructions'] / max(totals['instructions'], 1):.1%}",
            *(f"{row[count]:,}" if count in row else None for count in COUNTS),
            *(row[name] for name in names),
        ]
        for row in rows
    ]
    return format_table(("share", *COUNTS, *names), cells, right=("share", *COUNTS))


def _profile_facts(described: Described) -> dict[str, str]:
    facts = {
        "trace": f"{format_bytes(described['bytes'])} in {counted(described['blocks'], 'block')}",
        "decoded": (
            f"{counted(described['instructions'], 'instruction')} in {counted(described['ranges'], 'range')}; "
            f"{described['branches']:,} ended in a taken branch"
        ),
        "undecodable": "nothing",
    }
    if size := described["undecodable_bytes"]:
        causes = (
            f"{format_bytes(described[key])} {cause}" for key, cause in _UNDECODABLE.items() if described[key]
        )
        facts["undecodable"] = f"{format_bytes(size)}, {size / described['bytes']:.1%}: {', '.join(causes)}"
    if described["pathless_instructions"]:
        facts["pathless"] = (
            f"{counted(described['pathless_instructions'], 'more instruction')} at unknown places"
        )
    return facts | _missing(described)


def _profile_notes(described: Described, functions_shown: int | None) -> list[str]:
    unread = sorted(
        (row for row in described["binaries"] if row["no_code_entries"]),
        key=lambda row: -row["no_code_entries"],
    )
    notes = [
        f"No code for {row['binary']}, entered {counted(row['no_code_entries'], 'time')}: "
        f"{row['why_missing'] or 'the trace leads past the end of the file'}."
        for row in unread[:_MOST_REASONS]
    ]
    if len(unread) > _MOST_REASONS:
        notes.append(f"{len(unread) - _MOST_REASONS} more have no code. --json lists them.")
    if functions_shown and functions_shown < len(described["functions"]):
        notes.append(
            f"These are {functions_shown} of {len(described['functions']):,} functions. --top 0 shows all."
        )
    return notes + list(described["notes"])
