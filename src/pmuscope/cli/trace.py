"""pmuscope trace: record hardware trace, list its blocks, and decode it."""

import argparse

from pmuscope.cli import trace_read, trace_record

_ACTIONS = {
    "record": (
        "trace into a perf.data file, and say what was lost",
        trace_record.add_record,
        trace_record.record,
    ),
    "plan": ("say how fast the buffer would fill, without tracing", trace_record.add_plan, trace_record.plan),
    "blocks": ("list a file's unbroken stretches of trace", trace_read.add_blocks, trace_read.blocks),
    "decode": ("count what ran, from CoreSight trace", trace_read.add_decode, trace_read.decode),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, (summary, add_options, _) in _ACTIONS.items():
        add_options(actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))


def run(args: argparse.Namespace) -> int:
    return _ACTIONS[args.action][2](args)
