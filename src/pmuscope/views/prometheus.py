"""A Prometheus exporter: running totals, and what the slices showed between one scrape and the next."""

import contextlib
import math
import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from prometheus_client import MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pmuscope.analysis.grouping import Grouping
from pmuscope.analysis.recent import Feed, Window
from pmuscope.durations import SECOND
from pmuscope.errors import PmuscopeError
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Floats, Slices
from pmuscope.views.text import printable

MOST_SERIES = 2000  # events and metrics, times groups
MOST_SCRAPERS = 8
_WINDOW = "since this scraper's last scrape"
_FAMILIES = {  # of each statistic: the name for counts, the name for metrics and levels, and the help
    "mean": (None, "pmuscope_value", f"A metric or level {_WINDOW}."),
    "peak": ("pmuscope_event_rate_peak", "pmuscope_value_peak", f"The highest in any slice {_WINDOW}."),
    "p99": ("pmuscope_event_rate_p99", "pmuscope_value_p99", f"The 99th percentile of the slices {_WINDOW}."),
    "coverage": (
        "pmuscope_event_coverage_ratio",
        "pmuscope_value_coverage_ratio",
        f"The share of the time {_WINDOW} that was counted and not estimated.",
    ),
}
_HEALTH = {
    "slices_due": "Slices that were planned.",
    "slices_delivered": "Slices that arrived.",
    "records_lost": "Records that the kernel dropped from its rings.",
    "throttles": "Times that the kernel throttled a timer.",
}


class Exporter:
    """One thread calls `add`, and any may call `scrape`. Each scraper has a window of its own."""

    def __init__(self, layout: Layout, health: Health, slice_ns: int, by: Sequence[str]) -> None:
        grouping = Grouping(layout, by, final=False)
        grouping.of_channels()
        if (series := (len(layout.events) + len(layout.metrics)) * len(grouping.keys)) > MOST_SERIES:
            raise PmuscopeError(
                f"That would be {series:,} sets of labels, and the limit is {MOST_SERIES:,}. "
                "Count fewer events, or choose a coarser --by."
            )
        self._health, self._slice_ns = health, slice_ns
        self._feed = Feed(layout, [(slice_ns, by)])
        self._lock = threading.Lock()
        self._total, self._since_anyone = Window(), Window()
        self._windows: dict[Hashable, Window] = {}  # the scraper that came longest ago is first
        self._last_answer: list[Metric] = []
        self._process = ProcessCollector(registry=None)

    def add(self, blocks: Sequence[Slices]) -> None:
        with self._lock:
            for stretch in self._feed.add(blocks, self._health.duration_ns, is_last=self._health.complete)[0]:
                part = Window.of(stretch, with_quantiles=True)
                # Scrapers that came between the same two batches share a window.
                for window in {self._total, self._since_anyone, *self._windows.values()}:
                    window.add(part, with_quantiles=window is not self._total)

    def scrape(self, scraper: Hashable) -> list[Metric]:
        """A new scraper's window begins at anyone's last scrape. With no new slices, the last answer stands."""
        with self._lock:
            window = self._windows.pop(scraper, self._since_anyone)
            if window.merged:
                self._last_answer = self._describe(window)
            if self._since_anyone.merged:
                self._since_anyone = Window()
            self._windows[scraper] = self._since_anyone
            if len(self._windows) > MOST_SCRAPERS:
                del self._windows[next(iter(self._windows))]
            return [*self._last_answer, *self._describe_health(), *self._process.collect()]

    def _describe(self, window: Window) -> list[Metric]:
        reading = window.reading()
        latest = reading.labels
        in_seconds = np.array([unit == "ns" for unit in latest.units])
        factor = np.where(in_seconds, 1 / SECOND, 1)[:, None]
        names = _distinct(latest.names)
        series: tuple[list[Any], list[Any]] = [], []  # counts; metrics and levels
        for row, group in latest.series:
            keys = ("" if key is None else printable(key) for key in latest.keys[group])
            unit = "seconds" if in_seconds[row] else printable(latest.units[row])
            series[not reading.is_count[row]].append((row, group, [names[row], unit, *keys]))
        labels = [[subject, "unit", *latest.key_names] for subject in ("event", "name")]
        counter = CounterMetricFamily(
            "pmuscope_events", "The count since the exporter started.", labels=labels[0]
        )
        families = [_filled(counter, series[0], self._total.reading().total * factor)]
        statistics = {"mean": reading.mean, "peak": window.peak, "p99": window.quantile(0.99)}
        statistics = {name: values * factor for name, values in statistics.items()} | {
            "coverage": reading.coverage
        }
        for statistic, (*family_names, text) in _FAMILIES.items():
            for kind, name in enumerate(family_names):
                if name and series[kind]:
                    help_text = text + " Per second." * ("_rate_" in name)
                    gauge = GaugeMetricFamily(name, help_text, labels=labels[kind])
                    families.append(_filled(gauge, series[kind], statistics[statistic]))
        return [
            *families,
            GaugeMetricFamily("pmuscope_window_seconds", f"The time {_WINDOW}.", window.seconds),
        ]

    def _describe_health(self) -> Iterator[Metric]:
        health = self._health
        for name, text in _HEALTH.items():
            yield CounterMetricFamily(f"pmuscope_{name}", text, health[name])
        slice_ns = max(health.slice_ns or 0, self._slice_ns)
        yield GaugeMetricFamily("pmuscope_slice_seconds", "How long a slice lasts.", slice_ns / SECOND)
        if health.revisit_ns:
            yield GaugeMetricFamily(
                "pmuscope_revisit_seconds", "How often a rotated event is seen.", health.revisit_ns / SECOND
            )


def _distinct(names: Sequence[str]) -> list[str]:
    """Prometheus refuses two series with the same labels."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in map(printable, names):
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return distinct


def _filled(family: CounterMetricFamily | GaugeMetricFamily, series: list[Any], values: Floats) -> Metric:
    table = values.tolist()
    for row, group, labels in series:
        if math.isfinite(table[row][group]):
            family.add_metric(labels, table[row][group])
    return family


class _Handler(MetricsHandler):
    server: Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the scraper gave up, or a health check only connected
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        options = parse_qs(query)
        if path not in ("/", "/metrics"):
            self.send_error(404, "The metrics are at /metrics")
            return
        self.path = path  # the library's filter by name needs a registry that keeps no windows
        self._scraper = (self.client_address[0], self.headers.get("User-Agent"), *options.get("scraper", ()))
        self.registry = self
        super().do_GET()

    def collect(self) -> list[Metric]:
        return self.server.exporter.scrape(self._scraper)


class Server(socketserver.ThreadingTCPServer):
    """It takes its port when it is made, and answers during `serving`."""

    allow_reuse_address = daemon_threads = True
    exporter: Exporter

    def __init__(self, address: str, port: int) -> None:
        try:
            self.address_family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
            super().__init__(place, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise PmuscopeError(
                f"Cannot listen on {address} port {port}: {getattr(error, 'strerror', error)}. "
                "Choose another with --port or --address."
            ) from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    @contextlib.contextmanager
    def serving(self, exporter: Exporter) -> Iterator[None]:
        self.exporter = exporter
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
