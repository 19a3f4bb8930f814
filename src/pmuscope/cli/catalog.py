"""pmuscope catalog: add vendors' event and metric names, or show which are in use."""

import argparse
import json
import sys

lazy from rich.console import Console
lazy from rich.progress import DownloadColumn, Progress

from pmuscope.events.catalog import index_path
from pmuscope.events.catalog_add import PINNED_RELEASE, add_catalog
from pmuscope.events.resolver import Resolver
lazy from pmuscope.gpu.intel import metric_sets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="index Linux's pmu-events, replacing any earlier catalog")
    add.add_argument(
        "source",
        metavar="PATH_OR_URL",
        nargs="?",
        default=PINNED_RELEASE,
        help="a kernel tree, or a kernel or perf source tarball (default: %(default)s); "
        "for Intel's GPUs, an IGT or Mesa tree or a folder of oa-*.xml files",
    )
    show = actions.add_parser("show", help="say where the catalog came from, and what it has for this CPU")
    for action in (add, show):
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if args.action == "add" and _add_gpu_metric_sets(args):
        return 0
    added = _add(args.source) if args.action == "add" else {}
    catalog = Resolver().catalog
    if args.json:
        facts = {"source": catalog.source, "index": index_path(), "cpu_id": catalog.cpu_id or None}
        print(json.dumps(facts | {"cpu_models": sorted(set(catalog.models.values()))} | added))
        return 0
    if added:
        print("Added {events:,} events and {metrics:,} metrics for {models} CPU models.".format(**added))
    print("There is no catalog." if catalog.source is None else f"{index_path()} is from {catalog.source}.")
    for cpu_id, model in catalog.models.items():
        print(f"This CPU, {cpu_id}, is {model}. `pmuscope list` shows its events and metrics.")
    if advice := catalog.advice().strip():
        print(advice)
    return 0


def _add_gpu_metric_sets(args: argparse.Namespace) -> bool:
    """Whether the source was Intel's GPU metric sets, which are kept beside the CPUs' catalog."""
    if paths := metric_sets.find_files(args.source):
        counts = metric_sets.add_files(paths)
        text = f"Added {sum(counts.values()):,} Intel GPU metric sets, for {', '.join(counts)}."
        print(json.dumps({"gpu_metric_sets": counts}) if args.json else text)
    return bool(paths)


def _add(source: str) -> dict[str, int]:
    print(f"Reading {source}", file=sys.stderr)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        rows = add_catalog(source, lambda done, total: bar.update(task, completed=done, total=total))
    if rows.skipped:
        print(
            f"Skipped {len(rows.skipped):,} entries of unknown form, such as {rows.skipped[0]!r}.",
            file=sys.stderr,
        )
    models = {model for _, model in rows.models}
    return {"models": len(models), "events": len(rows.events), "metrics": len(rows.metrics)}
