"""pmuscope record"""

import argparse
import contextlib
import errno
import os

from pmuscope.analysis.grouping import parse_by
from pmuscope.capture.repeat import open_session
from pmuscope.capture.request import prepare
from pmuscope.cli import counting, options
from pmuscope.cli.output import create_keeping, run_progress
from pmuscope.durations import MS, format_duration
from pmuscope.errors import PmuscopeError
from pmuscope.plan.planner import DEFAULT_SLICE_NS
from pmuscope.recording.naming import fill_name, rank_of
from pmuscope.views.json_output import health_json
from pmuscope.views.terminal import format_health

_FLUSH_NS = 900 * MS  # each batch has a fixed cost, and a kill must lose less than a second
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_what(parser)
    options.add_where(parser)
    options.add_repeat(parser)
    parser.add_argument(
        "--by", metavar="KEY", help="keep a task's counts apart by cpu, or by thread whatever that costs"
    )
    parser.add_argument(
        "-o",
        "--output",
        default="run.pmu",
        metavar="FILE",
        help="the recording; {host}, {rank} and {pid} are filled in (default: run.pmu)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace an earlier file, and do not keep it as FILE.old"
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    request = counting.request_of(
        args, resolution_ns=DEFAULT_SLICE_NS, by=parse_by(args.by), threads_if_cheap=True
    )
    rank = rank_of(os.environ)
    args.output = fill_name(args.output, rank)
    prepared = prepare(request)
    # Not lazy: Arrow would load between creating the file and writing its header.
    from pmuscope.recording.file import RecordingWriter

    with open_session(prepared, args.repeat, options.tell) as session:
        health = session.health
        session.layout.about |= {"rank": rank.in_job} if rank else {}
        file = create_keeping(args.output, force=args.force)
        created = os.fstat(file.fileno())
        try:
            with (
                contextlib.closing(RecordingWriter(file, session.layout, health)) as writer,
                run_progress(
                    "Recorded",
                    health,
                    args.duration and args.duration * args.repeat,
                    shown=not request.target.watches_command,
                ) as update,
            ):
                for blocks in session.batches(_FLUSH_NS):
                    writer.write(blocks)
                    update()
        except OSError as error:
            kept = " What was written still opens." * bool(health.duration_ns)
            fix = " Free some space, or use -o to write elsewhere." * (error.errno in _OUT_OF_SPACE)
            raise PmuscopeError(
                f"Recording to {args.output} stopped after {format_duration(health.duration_ns)}: "
                f"{error.strerror or error}.{kept}{fix}"
            ) from None
        status = session.finish()
        if not (os.path.exists(args.output) and os.path.samestat(created, os.stat(args.output))):
            health.note(
                f"{args.output} was moved or replaced during this run. If another recorder did that, look for "
                f"this run in {args.output}.old, and give each its own name with -o 'run-{{pid}}.pmu'."
            )
        if args.json:
            print(health_json(health, output=args.output))
        else:
            options.tell(
                f"recorded {format_duration(health.duration_ns)}. See it with `pmuscope report {args.output}`."
            )
            for line in (format_health(health), *health.notes):
                options.tell(line)
        return status
