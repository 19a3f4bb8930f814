"""Making perf.data files and PMCU streams for tests: with perf, or byte by byte from the formats' descriptions."""

import itertools
import struct
import subprocess

import numpy as np
from support import need_tool

IP, TID, TIME, READ, CALLCHAIN, ID, CPU, PERIOD, IDENTIFIER = (
    1 << bit for bit in (0, 1, 2, 4, 5, 6, 7, 8, 16)
)
USUAL = IDENTIFIER | IP | TID | TIME | CPU | PERIOD
SAMPLE_ID_ALL, INHERIT = 18, 1
USER, DEFERRED = 2**64 - 512, 2**64 - 640  # markers in call chains


def perf(*arguments, **options):
    """Run perf, and return its output as bytes."""
    command = [need_tool("perf"), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done


class Builder:
    """A file in either byte order. Event number n has the ids 100n + 100 to 100n + 103."""

    def __init__(self, order="<", attr_size=128):
        self.order, self.attr_size = order, attr_size
        self.attrs, self.records = [], []
        self.features = {3: self.string("box")}

    def pack(self, layout, *values):
        return struct.pack(self.order + layout, *values)

    def string(self, text):
        return self.pack("I64s", 64, text.encode())

    def event(self, config, *, type=1, sample_type=USUAL, period=1, read_format=0, flags=(SAMPLE_ID_ALL,)):
        bits = sum(1 << (bit if self.order == "<" else 63 - bit) for bit in flags)
        attr = self.pack("IIQQQQQ", type, self.attr_size, config, period, sample_type, read_format, bits)
        self.attrs.append(attr.ljust(self.attr_size, b"\0"))
        return 100 * len(self.attrs)

    def pmus(self, names):
        entries = [self.pack("I", number) + self.string(name) for number, name in names.items()]
        self.features[16] = self.pack("I", len(entries)) + b"".join(entries)

    def record(self, kind, body=b"", misc=0, payload=b""):
        self.records.append(self.pack("IHH", kind, misc, 8 + len(body)) + body + payload)

    def sample(self, id, time_ns, *, ip=0x1000, pid=7, tid=8, cpu=0, period=1, more=b""):
        """With the USUAL fields."""
        self.record(9, self.pack("QQIIQIIQ", id, ip, pid, tid, time_ns, cpu, 0, period) + more, misc=2)

    def trailer(self, id, time_ns, cpu=0):
        return self.pack("IIQIIQ", 7, 8, time_ns, cpu, 0, id)

    def auxtrace(self, data, offset, idx=0, cpu=0):
        data += bytes(-len(data) % 8)
        self.record(71, self.pack("QQQIiiI", len(data), offset, 0, idx, -1, cpu, 0), payload=data)

    def _ids(self, index):
        return self.pack("4Q", *range(100 * index + 100, 100 * index + 104))

    def _magic(self):
        return self.pack("Q", int.from_bytes(b"PERFILE2", "little"))

    def piped(self):
        head = Builder(self.order)
        for index, attr in enumerate(self.attrs):
            head.record(64, attr + self._ids(index))
        for bit, content in self.features.items():
            head.record(80, self.pack("Q", bit) + content)
        return self._magic() + self.pack("Q", 16) + b"".join(head.records + self.records)

    def stored(self, long_bytes=8):
        """`long_bytes` is the size of the writer's long, of which the feature bitmap is an array."""
        ids = b"".join(map(self._ids, range(len(self.attrs))))
        attrs = b"".join(
            attr + self.pack("QQ", 104 + 32 * index, 32) for index, attr in enumerate(self.attrs)
        )
        data, data_at = b"".join(self.records), 104 + len(ids) + len(attrs)
        table, contents = b"", b""
        for _, content in sorted(self.features.items()):
            table += self.pack(
                "QQ", data_at + len(data) + 16 * len(self.features) + len(contents), len(content)
            )
            contents += content
        bitmap = np.frombuffer(
            sum(1 << bit for bit in self.features).to_bytes(32, "little"), f"<u{long_bytes}"
        )
        sizes = self.pack(
            "8Q", 104, self.attr_size + 16, 104 + len(ids), len(attrs), data_at, len(data), 0, 0
        )
        head = self._magic() + sizes + bitmap.astype(f"{self.order}u{long_bytes}").tobytes()
        return head + ids + attrs + data + table + contents


def two_events(samples=50, **options):
    file = Builder(**options)
    ids = [file.event(2), file.event(3, sample_type=USUAL | CALLCHAIN)]
    for number in range(samples):
        chain = file.pack("4Q", 3, USER, 0x400000 + number, 0x500000) * (number % 2)
        file.sample(
            ids[number % 2],
            1000 + number,
            ip=0x400000 + number,
            cpu=number % 3,
            period=number + 1,
            more=chain,
        )
    return file


def group_file(flags=(SAMPLE_ID_ALL,)):
    file = Builder()
    for config in (0, 2):
        file.event(config, sample_type=USUAL | READ, read_format=0b1111, flags=flags)

    def read(time_ns, enabled, running, faults, cpu=0, tid=8):
        values = file.pack("7Q", 2, enabled, running, running, 100 + cpu, faults, 200 + cpu)
        file.sample(100 + cpu, time_ns, cpu=cpu, tid=tid, more=values)

    return file, read


def stat_file(cpu_numbers, rounds=3):
    file = Builder()
    counted, _ = file.event(2), file.event(0, type=0)
    file.record(74, file.pack("4H", 0, 2, 4, 6))
    for number in range(1, rounds + 1):
        for cpu in cpu_numbers:
            file.record(76, file.pack("QIIQQQ", counted, cpu, 0, 10 * number, 100 * number, 50 * number))
        file.record(77, file.pack("QQ", 0, 100 * number))
    return file


def pmcu_perf_data(data, name="hisi_pmcu_sccl3", cuts=(0, 40, 5000, 16384), skip=None):
    file = Builder()
    file.event(5 << 32 | 100, type=12)
    file.pmus({1: "software", 12: name})
    file.record(70, file.pack("IIQ", 7, 0, 12))
    for start, end in reversed(list(itertools.pairwise([*cuts, len(data)]))):
        if start != skip:
            file.auxtrace(data[start:end], start)
    return file


def pmcu_stream(ids, counts, cycles=None, contexts=None, *, counters=8, chunk_bytes=4 << 20):
    """The bytes that a PMCU writes. Without `cycles` it is in compatibility mode.

    `counts` is [sample, event, CPU]; `cycles` and `contexts` are [sample, subsample, CPU].
    """
    samples, _, cpus = counts.shape
    counters = min(counters, len(ids))
    padding = -len(ids) % counters
    ids, counts = (
        [*ids, *[0xC000] * padding],
        np.pad(counts, ((0, 0), (0, padding), (0, 0)), constant_values=77),
    )
    subsamples, clusters = len(ids) // counters, cpus // 8
    cpu_at = [8 * (position % clusters) + position // clusters for position in range(cpus)]
    tasks = np.zeros((samples, subsamples, 2, cpus), "<u4")
    tasks[:, :, 1] = 0 if contexts is None else contexts[..., cpu_at]
    parts = [tasks, counts[..., cpu_at].astype("<u8")] + (
        [] if cycles is None else [cycles[..., cpu_at].astype("<u8")]
    )
    body = np.concatenate(
        [np.ascontiguousarray(part).reshape(samples, subsamples, -1).view("u1") for part in parts], 2
    )
    fields = (chunk_bytes, counters, cpus, cycles is None, body.shape[2], subsamples, len(ids), *ids)
    stream = bytearray(struct.pack(f"<{len(fields)}I", *fields))
    stream += b"\xa5" * (-len(stream) % 16)
    for sample in body:
        left = -len(stream) % chunk_bytes
        stream += b"\xa5" * (left if left < sample.size else 0) + sample.tobytes()
    return bytes(stream)
