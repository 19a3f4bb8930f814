"""The plan before a trace is recorded, and the loss account after it."""

import statistics
from typing import Any

import numpy as np

from pmuscope.durations import format_duration
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.trace.budget import SHORTEST_PERIOD_NS, WRITE_RATE, Budget
from pmuscope.trace.setup import Setup
from pmuscope.views.text import printable, sparkline

type Described = dict[str, Any]
_SPARKLINE_WIDTH = 40


def format_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    value = count / 1024**power
    return (
        f"{value:.{0 if value >= 100 else 1}f}".removesuffix(".0")
        + " "
        + ("B", "KiB", "MiB", "GiB", "TiB")[power]
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_facts(facts: dict[str, str], notes: list[str]) -> str:
    width = max(map(len, facts))
    lines = [f"{label:{width}}  {text}" for label, text in facts.items()] + [
        f"note: {note}" for note in notes
    ]
    return "\n".join(map(printable, lines))


def describe_plan(setup: Setup, budget: Budget) -> Described:
    strobing = setup.request.strobing
    return {
        "event": setup.name,
        "type": setup.encoding.type,
        **{word: getattr(setup.encoding, word) for word in ("config", "config1", "config2", "config3")},
        "target": setup.request.target.describe(),
        "cpus": list(setup.cpus),
        "sink": setup.sink,
        "has_interrupt": setup.has_interrupt,
        "filter": setup.filter or None,
        "strobing": strobing and vars(strobing),
        "sources": budget.sources,
        "rate": budget.rate,
        "duty": budget.duty,
        "total_rate": budget.total_rate,
        "buffer_bytes": budget.buffer_bytes,
        "fill_ns": round(budget.fill_ns),
        "period_ns": budget.period_ns,
        "period_is_fixed": budget.fixed_period_ns is not None,
        "blind_share": budget.blind_share,
        "keeps_up": budget.keeps_up,
        "notes": _plan_notes(setup, budget),
    }


def _plan_notes(setup: Setup, budget: Budget) -> list[str]:
    notes, strobing = [], setup.request.strobing
    if budget.buffer_bytes < setup.request.buffer_bytes:
        asked = format_bytes(setup.request.buffer_bytes)
        notes.append(f"There is no room for buffers of {asked}. Raise `ulimit -l`, or run as root.")
    if budget.wraps and not budget.polls:
        notes.append("Without polling, the sink keeps only the newest bytes of each stretch that fills it.")
    elif budget.wraps:
        sooner = "a shorter --poll, " if budget.fill_ns > SHORTEST_PERIOD_NS else ""
        larger = format_bytes(budget.buffer_needed).replace(" ", "")
        notes.append(
            f"The buffer would wrap between polls. Use {sooner}--buffer {larger}, --filter or --strobe."
        )
    if budget.total_rate > WRITE_RATE:
        notes.append(
            f"Few disks take more than {format_bytes(WRITE_RATE)}/s. Trace fewer CPUs, or use --filter or --strobe."
        )
    if strobing:
        notes.append("Strobing only lowers the rate. It neither flushes the sink nor keeps it from wrapping.")
    if strobing and not strobing.preset:
        notes.append("The machine-wide strobing settings are changed for the run, and then restored.")
    return notes


def format_plan(plan: Described) -> str:
    facts = {"trace": f"{plan['event']} of {plan['target']}, on CPU {format_cpu_list(plan['cpus'])}"}
    if plan["filter"]:
        facts["filter"] = plan["filter"]
    duty = ""
    if strobing := plan["strobing"]:
        facts["strobing"] = (
            f"{strobing['window']:,} cycles in every {strobing['window'] * strobing['period']:,}"
        )
        duty = f" × 1/{strobing['period']}"
    facts["rate"] = (
        f"{counted(plan['sources'], 'source')} × {format_bytes(plan['rate'])}/s{duty} "
        f"= {format_bytes(plan['total_rate'])}/s, assumed (see --rate)"
    )
    kind = "for each CPU, with an interrupt" if plan["has_interrupt"] else "with no interrupt"
    facts["buffer"] = (
        f"{format_bytes(plan['buffer_bytes'])} {kind}; full in {format_duration(plan['fill_ns'])}"
    )
    facts["polling"] = "not needed" if plan["has_interrupt"] else "off"
    if plan["period_ns"]:
        tuned = "" if plan["period_is_fixed"] else " at first, then tuned"
        facts["polling"] = (
            f"every {format_duration(plan['period_ns'])}{tuned}; blind about {plan['blind_share']:.1%} of the time"
        )
    facts["keeps up"] = "yes, at that rate" if plan["keeps_up"] else "no"
    return format_facts(facts, plan["notes"])


def format_account(account: Described, plan: Described, output: str) -> str:
    duration_ns, polls = account["duration_ns"], account["per_poll"]
    facts = {"kept": f"{format_bytes(account['bytes'])} from {format_duration(duration_ns)}, in {output}"}
    if account["polls"]:
        fills = polls["fill"]
        facts["polls"] = (
            f"{account['polls']:,}, every {format_duration(statistics.median(polls['period_ns']))} (median)"
        )
        facts["fill"] = (
            f"{sparkline(np.array(fills), _SPARKLINE_WIDTH)}  "
            f"median {statistics.median(fills):.0%}, most {max(fills):.0%} of {format_bytes(account['buffer_bytes'])}"
        )
        facts["blind"] = (
            f"{format_duration(account['blind_ns'])}, {account['blind_ns'] / duration_ns:.2%} of the run; "
            f"{format_duration(max(polls['blind_ns']))} at most"
        )
    facts["wraps"] = f"{account['wraps']:,}"
    if account["bytes"]:
        tenths = account["bytes_by_tenth"]
        shares = " ".join(f"{size / account['bytes']:.0%}" for size in tenths)
        facts["by tenth"] = f"{sparkline(np.array(tenths, float), len(tenths))}  {shares}"
        facts["whole"] = f"at least {np.floor(account['whole_share'] * 1000) / 1000:.1%} of the run"
    return format_facts(facts, _account_notes(account, plan))


def _account_notes(account: Described, plan: Described) -> list[str]:
    notes = []
    if account["wraps"]:
        fix = "Use a larger --buffer, --filter or --strobe"
        if not plan["has_interrupt"] and (plan["period_is_fixed"] or not plan["period_ns"]):
            fix = "Leave out --poll, so that the period tunes itself"
        notes.append(f"Each wrap lost trace, and the kernel does not say how much. {fix}.")
    if account["failed_starts"]:
        notes.append(
            f"A source could not start {counted(account['failed_starts'], 'time')}: its ring was full, "
            "another program has the sink, or the unit lacks a feature in the event."
        )
    if account["gaps"]:
        notes.append(f"The hardware marked {counted(account['gaps'], 'block')} as having gaps.")
    if account["lost_records"]:
        notes.append(
            f"The kernel dropped {counted(account['lost_records'], 'record')}, so wraps and mappings may be missing."
        )
    if not account["bytes"] and not account["failed_starts"]:
        notes.append(
            "No trace arrived. Check that the target ran, and that the filters and modifiers take it in."
        )
    return notes
