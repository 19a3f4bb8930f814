"""pmuscope trace record, and pmuscope trace plan"""

import argparse
import json
import re
import sys

from pmuscope.cli import counting, options
from pmuscope.cli.output import create_keeping, run_progress
from pmuscope.durations import SECOND, parse_duration
from pmuscope.errors import PmuscopeError
from pmuscope.linux.sysfs import Sysfs
from pmuscope.recording.layout import Health
from pmuscope.trace.budget import DEFAULT_RATE, SHORTEST_PERIOD_NS
from pmuscope.trace.recorder import Recorder
from pmuscope.trace.setup import DEFAULT_BUFFER_BYTES, Setup, TraceRequest
from pmuscope.trace.strobing import Strobing
from pmuscope.views.trace_capture import describe_plan, format_account, format_plan

_SMALLEST_BUFFER, _LARGEST_BUFFER = 16 << 10, 2 << 30
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}


def add_record(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    parser.add_argument("-o", "--output", default="perf.data", metavar="FILE", help="(default: perf.data)")
    parser.add_argument(
        "--force", action="store_true", help="replace an earlier file, and do not keep it as FILE.old"
    )


def add_plan(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    options.add_sysfs(parser)


def _add_request(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to trace")
    what.add_argument(
        "-e", "--event", help="in perf's syntax: cs_etm/@tmc_etr0/u (default: the machine's trace PMU)"
    )
    what.add_argument("--sink", metavar="NAME", help="a CoreSight sink (default: the kernel's choice)")
    what.add_argument("--no-timestamps", action="store_true", help="leave timestamps out of the trace")
    what.add_argument("--no-context-ids", action="store_true", help="leave task ids out of the trace")
    what.add_argument(
        "--filter",
        action="append",
        default=[],
        help="an address filter in perf's syntax: 'filter main@./app'",
    )
    what.add_argument(
        "--strobe",
        type=Strobing.parse,
        metavar="PRESET|WINDOW:PERIOD",
        help="trace WINDOW cycles in every PERIOD windows; presets 1 to 9 trace from 1/2 down to 1/4096",
    )
    how = parser.add_argument_group("how to keep up")
    how.add_argument(
        "--buffer",
        type=_buffer_bytes,
        default=DEFAULT_BUFFER_BYTES,
        metavar="SIZE",
        help="the trace buffer of each CPU, rounded up to a power of two (default: 4M)",
    )
    how.add_argument(
        "--poll",
        default="auto",
        metavar="TIME|auto|off",
        help="how often to flush the sink (default: tuned to the fill rate, if the sink has no interrupt)",
    )
    how.add_argument(
        "--rate",
        type=_size,
        default=DEFAULT_RATE,
        metavar="SIZE",
        help="the bytes a second expected of one busy CPU, for the plan and the first period (default: 256M)",
    )
    options.add_where(parser)
    options.add_json(parser)


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)\s*([kmg]?)(?:i?b)?(?:/s)?", text.strip().lower())
    if not match or float(match[1]) * 1024 ** _POWERS[match[2]] < 1:
        raise PmuscopeError(f"{text!r} is not a size. Write a number of bytes with K, M or G: 512K, 16M.")
    return float(float(match[1]) * 1024 ** _POWERS[match[2]])


def _buffer_bytes(text: str) -> int:
    if not _SMALLEST_BUFFER <= (size := int(_size(text))) <= _LARGEST_BUFFER:
        raise PmuscopeError(f"--buffer {text} is out of range. Give a size from 16K to 2G.")
    return 1 << (size - 1).bit_length()


def _request(args: argparse.Namespace) -> TraceRequest:
    poll = args.poll.strip().lower()
    poll_ns = None if poll in ("auto", "off") else parse_duration(poll, "ms")
    if poll_ns and poll_ns < SHORTEST_PERIOD_NS:
        raise PmuscopeError(
            f"--poll {args.poll} is too short. Give 1ms or more, with a larger --buffer if need be."
        )
    return TraceRequest(
        target=counting.target_of(args),
        event=args.event,
        sink=args.sink,
        timestamps=not args.no_timestamps,
        context_ids=not args.no_context_ids,
        filters=tuple(args.filter),
        strobing=args.strobe,
        buffer_bytes=args.buffer,
        poll=None if poll == "auto" else poll != "off",
        poll_ns=poll_ns,
        rate=args.rate,
        delay_ns=args.delay,
        duration_ns=args.duration,
    )


def plan(args: argparse.Namespace) -> int:
    setup = Setup(_request(args), args.sysfs)
    described = describe_plan(setup, setup.budget(args.buffer))
    print(json.dumps(described) if args.json else format_plan(described))
    return 0


def record(args: argparse.Namespace) -> int:
    setup = Setup(_request(args), Sysfs())
    with Recorder(setup) as recorder:
        described = describe_plan(setup, recorder.budget)
        if not args.json:
            print(format_plan(described), end="\n\n", file=sys.stderr)
        elif setup.request.strobing and not setup.request.strobing.preset:
            options.tell("The machine-wide strobing settings are changed for this run, and then restored.")
        health = Health()
        shown = not setup.request.target.watches_command
        with (
            create_keeping(args.output, force=args.force) as file,
            run_progress("Traced", health, args.duration, shown=shown) as update,
        ):

            def progress(elapsed_ns: int) -> None:
                if elapsed_ns // SECOND > health.duration_ns // SECOND:
                    health.duration_ns = elapsed_ns
                    update()

            try:
                recorder.record(file, progress)
            except OSError as error:
                raise PmuscopeError(
                    f"Recording to {args.output} stopped: {error.strerror or error}. What was written still opens. "
                    "Free some space, or use -o to write elsewhere."
                ) from None
        status = recorder.finish()
    account = recorder.account.summary()
    if args.json:
        print(json.dumps({"output": args.output, **account, "plan": described}))
    else:
        print(format_account(account, described, args.output), file=sys.stderr)
    return status
