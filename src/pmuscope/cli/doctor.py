"""pmuscope doctor"""

import argparse
import json
import textwrap

from pmuscope.capture.checkup import run_checks
from pmuscope.cli import options
from pmuscope.events.resolver import Resolver
from pmuscope.trace.checkup import check_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    checks = run_checks() + check_trace(Resolver())
    if args.json:
        print(json.dumps({"checks": [check._asdict() for check in checks]}))
    else:
        width = max(len(check.subject) for check in checks)
        for check in checks:
            head = f"{'ok' if check.ok else 'NO':4}{check.subject:{width}}  "
            print(textwrap.fill(check.detail, 110, initial_indent=head, subsequent_indent=" " * len(head)))
    return 0 if checks[0].ok else 1
