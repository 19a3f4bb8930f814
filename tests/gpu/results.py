"""Running a session in this process, and looking at results."""

from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.recording.layout import HeldSource
from pmuscope.run import Run


def capture(*events, **request):
    with Session(prepare(Request(events, **request))) as session:
        blocks = [block for batch in session.batches() for block in batch]
    return Run(HeldSource(session.layout, session.health, blocks))


def rows(run):
    return {row["name"]: row for row in run.totals().to_pylist()}


def totals(run):
    return {name: row["value"] for name, row in rows(run).items()}


def totals_by(run, key, name):
    return {row[key]: row["value"] for row in run.totals(by=key).to_pylist() if row["name"] == name}
