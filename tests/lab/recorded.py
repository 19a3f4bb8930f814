"""A scenario's recording, read on the host."""

import pmuscope


class Recorded:
    def __init__(self, outcome, name="run.pmu"):
        self.run = pmuscope.load(outcome.directory / name)
        self.health = self.run.health
        self.plan = self.run.layout.about["plan"]
        self.notes = " ".join(self.health.notes)
        assert self.health.complete

    def totals(self, *by):
        """The rows of totals, each with the `start_ns` and `end_ns` of its slices on the guest's clock."""
        spans = self.run.slices().group_by(["name", *by]).aggregate([("start_ns", "min"), ("end_ns", "max")])
        span_of = {tuple(span[key] for key in ("name", *by)): span for span in spans.to_pylist()}
        rows = self.run.totals(by).to_pylist()
        for row in rows:
            span = span_of[tuple(row[key] for key in ("name", *by))]
            row["start_ns"] = self.run.layout.start_ns + span["start_ns_min"]
            row["end_ns"] = self.run.layout.start_ns + span["end_ns_max"]
            row["span_ns"] = row["end_ns"] - row["start_ns"]
        return rows

    def totals_over(self, seconds, *by):
        """As `totals`, checking that each row accounts for the whole of a run that long."""
        rows = self.totals(*by)
        for row in rows:
            assert abs(row["span_ns"] / (seconds * 1e9) - 1) < 0.02, row
        return rows


def holds(row, truth):
    """Whether a row's interval holds the truth."""
    return row["low"] <= truth <= row["high"]


def share_held(rows, truths):
    return sum(holds(row, truth) for row, truth in zip(rows, truths, strict=True)) / len(rows)


def errors(rows, truths):
    return [abs(row["value"] / truth - 1) for row, truth in zip(rows, truths, strict=True)]
