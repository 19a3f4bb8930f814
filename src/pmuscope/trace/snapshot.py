"""Snapshot directories, in which Arm's debuggers and OpenCSD keep a trace with its registers and code."""

import configparser
import os
import re
from collections.abc import Callable

import numpy as np

from pmuscope.errors import FormatError, PmuscopeError, suggestion
from pmuscope.files import read_text
from pmuscope.trace import elf
from pmuscope.trace.blocks import BLOCK, EXTENT, Split
from pmuscope.trace.code import CodeMap, Image
from pmuscope.trace.frames import frames_from_dstream
from pmuscope.trace.model import CORESIGHT, Trace
from pmuscope.trace.units import ETE, ETMV3, ETMV4, PTM, TRACE_ID_MASK, Unit

INDEX = "snapshot.ini"
_LARGEST_INI_BYTES = 1 << 20
_MOST_DEVICES = 1 << 11
_FORMATS = ("coresight", "dstream_coresight", "source_data")
_PROTOCOLS = {"ETM3": ETMV3, "PTM": PTM, "PFT": PTM, "ETM4": ETMV4, "ETE": ETE}
_NEEDED_ETMV3 = ("ETMTRACEIDR", "ETMCR", "ETMIDR", "ETMCCER")
_NEEDED_ETMV4 = ("TRCTRACEIDR", "TRCCONFIGR", "TRCIDR0", "TRCIDR1", "TRCIDR2")


class _Ini:
    """Sections and keys ignore case. Of a repeated key, the last counts."""

    def __init__(self, path: str) -> None:
        self.path = path
        parser = configparser.ConfigParser(
            delimiters="=", inline_comment_prefixes=";", strict=False, interpolation=None
        )
        if not os.path.isfile(path):
            raise FormatError(f"The snapshot lacks {path}.")
        try:
            parser.read_file(
                (line.strip() for line in read_text(path, _LARGEST_INI_BYTES).splitlines()), path
            )
        except configparser.Error as error:
            raise FormatError(f"{path} is not an INI file. {' '.join(error.message.split())[:300]}") from None
        self.sections = {name.strip().lower(): dict(parser[name]) for name in parser.sections()}

    def section(self, name: str) -> dict[str, str]:
        return self.sections.get(name.lower(), {})

    def text(self, section: str, key: str) -> str:
        if not (value := self.section(section).get(key)):
            raise FormatError(f"{self.path} gives no {key} in [{section}].")
        return value

    def number(self, section: str, key: str) -> int:
        text = self.text(section, key)
        if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,19}", text):
            raise FormatError(f"{self.path}: {key}={text} in [{section}] is not a number such as 0x1000.")
        return int(text, 16 if "x" in text.lower() else 10)


def open_snapshot(directory: str, buffer_name: str | None = None) -> Trace:
    """The trace in one buffer: the first described, as with OpenCSD's own tools, unless another is named."""

    def inside(name: str) -> str:
        path = os.path.normpath(name.replace("\\", "/"))
        if os.path.isabs(path) or path.split("/")[0] == ".." or "\0" in path:
            raise FormatError(f"The snapshot names {name!r}, which is outside {directory}. Copy it in.")
        return os.path.join(directory, path)

    index = _Ini(inside(INDEX))
    device_files = dict.fromkeys(index.section("device_list").values())
    if not 0 < len(device_files) <= _MOST_DEVICES:
        raise FormatError(f"{index.path} must list from 1 to {_MOST_DEVICES:,} files in [device_list].")
    files = (_Ini(inside(name)) for name in device_files)
    devices = {device.text("device", "name").lower(): device for device in files}
    metadata = _Ini(inside(index.text("trace", "metadata")))
    section, problems = _choose_buffer(metadata, buffer_name)
    cores = {
        source.lower(): devices.get(core) for core, source in metadata.section("core_trace_sources").items()
    }
    wanted = metadata.text(section, "name").lower()
    sources = [
        source for source, name in metadata.section("source_buffers").items() if name.lower() == wanted
    ]
    if absent := [source for source in sources if source not in devices]:
        raise FormatError(f"{metadata.path} names the source {absent[0]!r}, which no device file describes.")
    units = [unit for source in sources if (unit := _unit(devices[source], cores.get(source)))]
    if not units:
        problems.append(
            f"In {metadata.path}, [source_buffers] gives this buffer no source of instruction trace."
        )
    layout = metadata.text(section, "format").lower()
    if layout not in _FORMATS:
        raise FormatError(f"{metadata.path}: the format {layout!r} is none of {', '.join(_FORMATS)}.")
    size, read = _reader(inside(metadata.text(section, "file")), layout)
    blocks = np.array([(size, 0, -1, -1, -1, 0, 1, layout != "source_data", True)], BLOCK)
    split = Split(blocks, np.array([(0, size)], EXTENT))
    return Trace(directory, CORESIGHT, split, read, units, lambda: _map_dumps(devices, inside), problems)


def _choose_buffer(metadata: _Ini, wanted: str | None) -> tuple[str, list[str]]:
    listed = re.findall(r"[^,\s]+", metadata.text("trace_buffers", "buffers").lower())
    by_name = {metadata.text(section, "name"): section for section in metadata.sections if section in listed}
    if not by_name:
        raise FormatError(f"{metadata.path} has no section for any buffer in [trace_buffers].")
    first, *others = by_name
    if wanted is None:
        notes = [f"This is buffer {first}. Choose {' or '.join(others)} with --buffer."] if others else []
        return by_name[first], notes
    if wanted not in by_name:
        raise PmuscopeError(
            f"The snapshot has no buffer {wanted!r}.{suggestion(wanted, by_name)} It has {', '.join(by_name)}."
        )
    return by_name[wanted], []


def _unit(device: _Ini, core: _Ini | None) -> Unit | None:
    """None for a source that does not trace instructions, such as an STM."""
    kind = device.text("device", "type").upper().replace("V", "")
    protocol = next((protocol for prefix, protocol in _PROTOCOLS.items() if kind.startswith(prefix)), None)
    if protocol is None:
        return None
    keys = {key.partition("(")[0].strip().upper(): key for key in device.section("regs")}
    needed = _NEEDED_ETMV4 if protocol in (ETMV4, ETE) else _NEEDED_ETMV3
    names = [*needed, *(name for name in keys if name.startswith(("TRCIDR", "TRCDEVARCH")))]
    registers = {name: device.number("regs", keys.get(name, name)) for name in names}
    profile = re.search(r"CORTEX-([RM])|-([RM])$", core.text("device", "type").upper()) if core else None
    trace_id = registers[needed[0]] & TRACE_ID_MASK
    letter = profile[1] or profile[2] if profile else "A"
    return Unit(device.text("device", "name"), protocol, registers, trace_id, profile=letter)


def _reader(path: str, layout: str) -> tuple[int, Callable[[int, int], bytes]]:
    with elf.open_regular(path) as file:
        if layout == "dstream_coresight":
            frames = frames_from_dstream(file.read())
            return len(frames), lambda offset, size: frames[offset : offset + size]

    def read(offset: int, size: int) -> bytes:
        with open(path, "rb") as file:
            return os.pread(file.fileno(), size, offset)

    return os.path.getsize(path), read


def _map_dumps(devices: dict[str, _Ini], inside: Callable[[str], str]) -> CodeMap:
    code, images = CodeMap(), dict[str, Image]()
    mapped = set()
    for device in devices.values():
        for section in (name for name in device.sections if name.startswith("dump")):
            name, keys = device.text(section, "file"), device.section(section)
            path, address = inside(name), device.number(section, "address")
            offset = device.number(section, "offset") if "offset" in keys else 0
            rest = os.path.getsize(path) - offset if os.path.isfile(path) else 0
            length = device.number(section, "length") if "length" in keys else rest
            if (path, address, offset) not in mapped:  # each core lists the memory that all of them share
                mapped.add((path, address, offset))
                code.map(None, address, length, offset, images.setdefault(path, Image(name, (path,))))
    return code.finish()
