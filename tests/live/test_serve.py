"""serve, scraped by a real Prometheus on loopback."""

import contextlib
import json
import re
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
from support import COMMAND, need_tool, pmuscope

PAGES = 3000
BURST = f"""
import mmap, sys
sys.stdin.readline()
pages = mmap.mmap(-1, {PAGES} << 16)
pages.madvise(mmap.MADV_NOHUGEPAGE)
pages[::1 << 16] = bytes({PAGES})
sys.stdin.readline()
"""


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
        return answer.read().decode()


def eventually(probe):
    deadline = time.monotonic() + 120
    while not (result := probe()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def exporter(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(*COMMAND, "serve", "--port", "0", *arguments, **pipes) as process:
        yield process, next(line for line in process.stderr if "serving" in line).split()[-1]


@contextlib.contextmanager
def prometheus(target_url, directory):
    job = {
        "job_name": "pmuscope",
        "static_configs": [{"targets": [urllib.parse.urlsplit(target_url).netloc]}],
    }
    (directory / "config.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    log = directory / "log"
    options = ["--config.file=config.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as file, running(need_tool("prometheus"), *options, cwd=directory, stderr=file):
        eventually(lambda: "ready to receive" in log.read_text())
        address = re.search(r"Listening on.*address=(127\.0\.0\.1:\d+)", log.read_text())[1]

        def query(text):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
            return [float(row["value"][1]) for row in json.loads(get(url))["data"]["result"]]

        yield query


def test_prometheus_sees_a_burst_that_is_shorter_than_its_interval(tmp_path):
    arguments = ["-e", "page-faults,task-clock", "--", sys.executable, "-Sc", BURST]
    with exporter(*arguments) as (process, url), prometheus(url, tmp_path) as query:
        assert url.startswith("http://127.0.0.1:")
        total, peak = (
            f'pmuscope_{name}{{event="page-faults"}}' for name in ("events_total", "event_rate_peak")
        )
        eventually(lambda: query(peak) == [0])
        (before,) = query(total)
        print(file=process.stdin, flush=True)
        eventually(lambda: query(total)[0] >= before + PAGES and query(peak) == [0])
        assert query(total)[0] - before == pytest.approx(PAGES, abs=100)
        assert query(f"max_over_time({peak}[5m])")[0] > 5 * PAGES
        assert query(f"resets({total}[5m])") == [0]
        assert query("min_over_time(up[5m])") == [1]


def test_promtool_accepts_rotated_events_metrics_and_odd_names():
    events = "page-faults,page-faults,task-clock,software/config=5,name='a\\b <é>'/"
    arguments = ["-e", events, "-M", "cpus_utilized", "--counters", "2", "--by", "cpu"]
    with exporter(*arguments, "--", sys.executable, "-c", "while True: pass") as (process, url):
        text = get(url)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(url + "/other")
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    subprocess.run([need_tool("promtool"), "check", "metrics"], input=text, text=True, check=True)
    assert r'event="a\\b <é>"' in text and 'event="page-faults #2"' in text
    assert 'pmuscope_value{cpu="0",name="cpus_utilized"' in text and "pmuscope_revisit_seconds" in text


def test_a_taken_port_is_refused_before_the_command_runs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = pmuscope("serve", "--port", taken.getsockname()[1], "--", "touch", tmp_path / "ran", status=2)
    assert "--port" in done.stderr and not (tmp_path / "ran").exists()


def test_unbounded_labels_are_refused():
    assert "fixed set of values" in pmuscope("serve", "--port", 0, "--by", "thread", status=2).stderr


def test_clients_that_hang_up_leave_no_traceback():
    with exporter("-e", "page-faults", "--", "cat") as (process, url):
        for request in (b"", b"GET /met", b"GET /absent HTTP/1.1\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.sendall(request)
        assert "pmuscope_slice_seconds" in get(url)
        process.stdin.close()
        assert "Traceback" not in process.stderr.read()
