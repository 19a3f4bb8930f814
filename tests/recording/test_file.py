import random
from pathlib import Path

import numpy as np
import pytest

import pmuscope
from pmuscope.recording import file
from pmuscope.recording.file import Recording, RecordingWriter
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import PER_SLICE_FIELDS, Slices


def write(path, seed=0, batches=4):
    """A recording whose layout grows as it goes. Returns its blocks, and the file's size after each batch."""
    rng, layout, health = np.random.default_rng(seed), Layout(start_ns=5), Health()
    writer = RecordingWriter(path.open("wb", buffering=0), layout, health)
    blocks, sizes = [], []
    for batch in range(batches):
        set_id = layout.add_set(layout.add_event(EventInfo(f"e{batch}{n}")) for n in range(2))
        channels = rng.integers(0, layout.channel(cpu=batch, region=f"r{batch}") + 1, 30)
        ends = np.cumsum(rng.integers(1000, 2000, 30)) + batch * 60_000
        values = rng.random((2, 30)) if batch == 1 else rng.integers(0, 1 << 50, (2, 30))
        values[: max(batch - 1, 0)] = 0  # some events are silent, and in the end all
        times = {"enabled_ns": 900, "running_ns": rng.integers(0, 901, 30), "gap_ns": 10, "gap_at_ns": 3}
        blocks.append(Slices.build(set_id, channels, ends - 1000, ends, values, flags=batch, **times))
        health.complete, health.duration_ns = batch == batches - 1, int(ends[-1])
        writer.write(blocks[-1:])
        sizes.append(path.stat().st_size)
    writer.close()
    return blocks, sizes


@pytest.mark.parametrize("seed", range(5))
def test_slices_come_back_as_written_on_every_pass(tmp_path, seed):
    written, _ = write(tmp_path / "a.pmu", seed)
    recording = Recording(tmp_path / "a.pmu")
    for _ in range(2):
        for before, after in zip(written, recording.blocks(), strict=True):
            for name in (*PER_SLICE_FIELDS, "values", "set_id"):
                np.testing.assert_array_equal(getattr(before, name), getattr(after, name))
    assert (len(recording.layout.events), recording.health.complete) == (8, True)


def test_a_cut_file_gives_its_whole_batches_and_is_incomplete(tmp_path):
    path = tmp_path / "a.pmu"
    _, sizes = write(path)
    data = path.read_bytes()
    for cut in range(sizes[0], sizes[-1], 97):
        path.write_bytes(data[:cut])
        recording = Recording(path)
        assert len(list(recording.blocks())) == sum(size <= cut for size in sizes)
        assert not recording.health.complete


def test_damage_gives_a_result_or_a_clear_error(tmp_path):
    path = tmp_path / "a.pmu"
    write(path)
    data, rng, outcomes = path.read_bytes(), random.Random(3), set()
    for _ in range(400):
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 5])):
            damaged[rng.randrange(len(data))] = rng.choice([0, 255, 127, 57, rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            run = pmuscope.load(path)
            run.outline(), run.totals(by="cpu"), run.slices()
            outcomes.add(run.health.complete)
        except pmuscope.PmuscopeError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT_VERSION", 2)
        write(tmp_path / "a.pmu")
    with pytest.raises(pmuscope.FormatError, match=r"version 2\. Upgrade"):
        pmuscope.load(tmp_path / "a.pmu")


def test_a_recording_of_format_version_1_opens_whole():
    """Never regenerate this file: it stands for those that users have. It is of `known calls 1000 2 1`."""
    run = pmuscope.load(Path(__file__).with_name("version-1.pmu"))
    assert run.health.complete
    assert run.totals().to_pylist()[0]["value"] == 4000
    assert run.totals(by="thread")["value"].to_pylist()[:4] == [1000] * 4
    assert (
        sum(row["value"] for row in run.timeline("1ms").to_pylist() if row["name"].endswith("getppid"))
        == 4000
    )
