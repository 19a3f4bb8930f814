import contextlib
import random
import re

import pytest
from live import perf
from support import need_root

from pmuscope.errors import EventError, PmuscopeError
from pmuscope.events import generic
from pmuscope.events.resolver import Resolver
from pmuscope.events.syntax import parse_event_lists
from pmuscope.linux.sysfs import Sysfs

PMU_FILES = {
    "cpu/type": "4",
    "cpu/format/event": "config:0-7,32-35",
    "cpu/format/umask": "config:8-15",
    "cpu/format/edge": "config:18",
    "cpu/format/ldlat": "config1:0-15",
    "cpu/events/loads": "event=0xcd,umask=0x1,ldlat=3",
    "power/type": "12",
    "power/cpumask": "0",
    "power/format/event": "config:0-7",
    "power/events/energy-pkg": "event=0x02",
    "power/events/energy-pkg.scale": "2.3283064365386962890625e-10",
    "power/events/energy-pkg.unit": "Joules",
}
COMPARED = ("type", "config", "config1", "config2", "bp_type", "pinned", "exclusive")
COMPARED += ("exclude_user", "exclude_kernel", "exclude_hv", "exclude_idle", "exclude_host")


@pytest.fixture(scope="module")
def resolver(tmp_path_factory):
    root = tmp_path_factory.mktemp("sys")
    for name, text in PMU_FILES.items():
        path = root / "bus/event_source/devices" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return Resolver(Sysfs(str(root)))


def perf_encoding(event):
    block = perf("stat", "-vv", "-e", event, "true").split("perf_event_attr:")[1].split("-----")[0]
    fields = dict(re.findall(r"(\w+) *\}? +(0x[0-9a-f]+|\d+)", block))
    return {name: int(fields.get(name, "0"), 0) for name in COMPARED}


def own_encoding(resolver, event):
    fields = resolver.resolve_text(event)[0].encodings[0].attr_fields()
    return {name: fields.get(name, 0) for name in COMPARED}


def test_generic_raw_and_watchpoint_encodings_match_perf(resolver):
    need_root()
    events = [*generic.USUAL, "cs", "faults", "l1d-miss", "LLC-store-misses", "r1a8", "cpu-cycles:uk"]
    events += [f"cs:{modifiers}" for modifiers in ("u", "k", "h", "uh", "I", "G", "D", "e")]
    events += ["mem:0x1000", "mem:0x1000:rw", "mem:0x1000/2:w", "mem:0x1000:x", "mem:0x1000/8:w:u"]
    assert {one: own_encoding(resolver, one) for one in events} == {one: perf_encoding(one) for one in events}


def test_this_machines_encodings_match_perf():
    need_root()
    live = Resolver()
    events = ["sched:sched_switch", "syscalls:sys_enter_read:u", "software/config=2/"]
    events += ["msr/tsc/", "msr/event=0/"] * ("msr" in live.pmus.by_name)
    assert {one: own_encoding(live, one) for one in events} == {one: perf_encoding(one) for one in events}


def test_terms_fill_split_fields_and_override_an_alias(resolver):
    split, alias = (
        event.encodings[0] for event in resolver.resolve_text("cpu/event=0x1c2,edge/,cpu/loads,ldlat=30/")
    )
    assert split.config == 0x1_0004_00C2
    assert (alias.config, alias.config1) == (0x01CD, 30)


def test_an_alias_has_its_scale_and_unit(resolver):
    (event,) = resolver.resolve_text("ENERGY-PKG")
    assert (event.name, event.unit, event.scale) == ("ENERGY-PKG", "Joules", 2**-32)


def test_groups_globs_ranges_and_names(resolver):
    events = resolver.resolve_text("{cycles,m*-faults}:u,cpu/event=1-2/,cpu/event=3,name=mine/")
    names = ["cycles", "minor-faults", "major-faults", "cpu/event=1/", "cpu/event=2/", "mine"]
    assert [event.name for event in events] == names
    assert [event.group for event in events] == [1, 1, 1, None, None, None]
    assert "exclude_kernel" in events[2].encodings[0].flags


@pytest.mark.parametrize(
    "saved",
    [
        b"cs\nfaults\ncpu/event=1,umask=2/\n",
        b"\xef\xbb\xbfcs\r\nfaults\r\n\r\ncpu/event=1,umask=2/",
        b'# my events\n"cs";"faults";"cpu/event=1,umask=2/"\n;;\n',
        b"  cs,\tfaults, # both software\rcpu/event=1,umask=2/,\r",
    ],
)
def test_event_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "my events").write_bytes(saved)
    specs = parse_event_lists([f"@{tmp_path}/my events"])
    assert [spec.text for spec in specs] == ["cs", "faults", "cpu/event=1,umask=2/"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cyles", "Did you mean cycles?"),
        ("cpu/lods/", "Did you mean loads?"),
        ("powr/energy-pkg/", "Did you mean power?"),
        ("cpu/umask=256/", "the largest is 0xff"),
        ("cycles:z", "'z' is not a modifier"),
        ("{cs,{faults}}", "cannot nest"),
        ("{cs", "is not closed"),
        ("cpu/event=1", "is not closed"),
        ("mem:nowhere", "not a number"),
        ("cpu/event=0-999,umask=0-255/", "limit of 10,000 events"),
    ],
)
def test_mistakes_are_named(resolver, text, message):
    with pytest.raises(EventError, match=re.escape(message)):
        resolver.resolve_text(text)


def test_any_text_gives_events_or_a_clear_error(resolver):
    pieces = [
        *"{},:/=*?[]-ukD 0'\"#\n\0é",
        "cpu",
        "cycles",
        "mem:",
        "0x",
        "event",
        "loads",
        "r1",
        "name",
        "9" * 40,
    ]
    rng, resolved = random.Random(1), 0
    for _ in range(4000):
        with contextlib.suppress(PmuscopeError):
            resolved += len(resolver.resolve_text("".join(rng.choices(pieces, k=rng.randint(1, 7)))))
    assert resolved > 100
