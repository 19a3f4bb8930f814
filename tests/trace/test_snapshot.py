"""Snapshot directories as people have them, and what decoding needs installed."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from support import pmuscope, shared_data

from pmuscope.errors import PmuscopeError
from pmuscope.trace import native, opencsd
from pmuscope.trace.opening import decode_trace


@pytest.fixture
def snapshot(tmp_path):
    copy = shutil.copytree(
        shared_data("traces/opencsd/q_elem"), tmp_path / "q_elem", copy_function=shutil.copyfile
    )
    copy.chmod(0o755)
    return copy


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_first_buffer_is_the_default_and_the_others_are_named(snapshot):
    printed = pmuscope("trace", "decode", snapshot / "snapshot.ini").stdout
    assert "19,778 instructions" in printed
    assert "33 more instructions at unknown places" in printed
    assert "Choose ETB_1 with --buffer" in printed
    assert decode_trace(snapshot, buffer="ETB_1").totals()["bytes"] == 522
    assert "It has ETB_2, ETB_1" in pmuscope("trace", "decode", snapshot, "--buffer", "x", status=2).stderr


def test_files_saved_on_windows_give_the_same_counts(snapshot):
    edit(snapshot / "cpu_0.ini", "bindir_64/", "bindir_64\\")
    for path in snapshot.glob("*.ini"):
        lines = (
            f"  {line.upper() if line.startswith('[') else line.replace('=', ' = ')} "
            for line in path.read_text().splitlines()
        )
        path.write_text("\ufeff; saved again\r\n" + "\r\n\r\n".join(lines))
    assert decode_trace(snapshot).totals()["instructions"] == 19_778


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cpu_0.ini", "bindir_64/OTHERS_exec", "../secret", "outside"),
        ("trace.ini", "session2.bin", "/dev/zero", "outside"),
        ("trace.ini", "source_data", "other", "the format 'other' is none of"),
        ("ETE_0_s2.ini", "TRCIDR0=0x2801cea1", "TRCIDR0=lots", "is not a number such as"),
        ("ETE_0_s2.ini", "TRCIDR0=", "NOTHING=", "gives no TRCIDR0 in"),
        ("snapshot.ini", "cpu_0.ini", "gone.ini", "lacks"),
        ("snapshot.ini", "[snapshot]", "A title", "is not an INI file"),
    ],
)
def test_a_broken_snapshot_names_the_cause(snapshot, name, old, new, message):
    edit(snapshot / name, old, new)
    with pytest.raises(PmuscopeError, match=message):
        decode_trace(snapshot)


def test_mangled_descriptions_give_a_result_or_a_message(snapshot):
    generator = random.Random(5)
    for _ in range(150):
        path = generator.choice(sorted(snapshot.glob("*.ini")))
        sound = path.read_text()
        lines = sound.splitlines()
        at = generator.randrange(len(lines))
        value = generator.choice(["", "0", "-1", "0xffffffffffffffff", "9" * 19, ".", "[", "é"])
        lines[at] = generator.choice(["", value, f"{lines[at].partition('=')[0]}={value}"])
        path.write_text("\n".join(lines))
        try:
            decode_trace(snapshot).totals()
        except (PmuscopeError, OSError) as error:
            assert str(error)
        path.write_text(sound)


def test_damaged_trace_gives_a_result(snapshot):
    """OpenCSD 1.3.3 crashes on some of these."""
    generator, sound = random.Random(2), (snapshot / "session2.bin").read_bytes()
    edit(snapshot / "ETE_0_s2.ini", "TRCIDR8=0x0", "TRCIDR8=0x20")  # so that the decoder waits for commits
    for _ in range(40):
        damaged = bytearray(sound)
        for _ in range(20):
            damaged[generator.randrange(20, len(sound))] = generator.choice([0x30, generator.randrange(256)])
        (snapshot / "session2.bin").write_bytes(damaged)
        totals = decode_trace(snapshot).totals()
        assert totals["undecodable_bytes"] <= totals["bytes"]


def test_a_missing_library_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(opencsd, "LIBRARY", "libopencsd_absent.so.1")
    with pytest.raises(PmuscopeError, match="apt install libopencsd1"):
        opencsd.library.__wrapped__()


def test_a_snapshot_refuses_other_places_for_its_code(snapshot, tmp_path):
    with pytest.raises(PmuscopeError, match="names its own code"):
        decode_trace(snapshot, symfs=tmp_path)


def test_doctor_says_whether_trace_can_be_recorded_and_decoded():
    checks = {one["subject"]: one for one in json.loads(pmuscope("doctor", "--json").stdout)["checks"]}
    assert checks["trace decoding"]["ok"]
    assert checks["hardware trace"]["ok"] == ("can use" in checks["hardware trace"]["detail"])


def test_no_cache_is_used_in_a_directory_that_another_user_controls(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "link").symlink_to(home)
    for cache in (home / ".cache", tmp_path / "link/.cache"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        home.chmod(0o1777)
        assert native._cache_path("target")
        home.chmod(0o777)
        assert native._cache_path("target") is None
    home.chmod(0o755)
    if os.geteuid() == 0:
        os.chown(home, 65534, 65534)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert native._cache_path("target") is None


def test_machine_code_is_cached_and_used_only_if_whole_and_private(snapshot, tmp_path):
    def compiles():
        script = "import pmuscope, sys; totals = pmuscope.decode_trace(sys.argv[1]).totals()\n"
        script += "print(totals['ranges'], 'numba' in sys.modules)"
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        ranges, imported = subprocess.check_output(
            [sys.executable, "-c", script, snapshot], env=environment
        ).split()
        assert ranges == b"378"
        return imported == b"True"

    assert compiles()
    assert not compiles()
    (cached,) = (tmp_path / "cache/pmuscope").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    assert compiles()
    cached.chmod(0o666)
    assert compiles()
