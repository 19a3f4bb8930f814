"""The id by which a catalog knows a processor."""

import os
import re

from pmuscope.linux.sysfs import CPU_DIRECTORY, Sysfs, read_setting

_MIDR_VERSION = 0x00F0000F  # the variant and the revision
_MIDR_FIELDS = {"CPU implementer": 24, "CPU variant": 20, "CPU part": 4, "CPU revision": 0}
_X86_VENDORS = {"0000": "GenuineIntel", "0002": "AuthenticAMD"}


def read_cpu_id(sysfs: Sysfs, cpu: int = 0) -> str:
    """As perf spells it: "GenuineIntel-6-8F-4", or an Arm CPU's MIDR. Empty if it is unknown."""
    return (
        os.environ.get("PERF_CPUID")
        or sysfs.read(CPU_DIRECTORY, f"cpu{cpu}/regs/identification/midr_el1")
        or _from_cpuinfo(sysfs, cpu)
        or _from_modalias(sysfs)
    )


def _from_cpuinfo(sysfs: Sysfs, cpu: int) -> str:
    path = os.path.realpath(sysfs.path("../proc/cpuinfo"))
    if path == "/proc/cpuinfo" and not sysfs.is_live:
        return ""  # that describes this machine, not the copied one
    text = read_setting(path) or ""
    section = text[max(text.find(f"processor\t: {cpu}\n"), 0) :].partition("\n\n")[0]
    facts = {name.strip(): value for name, _, value in (line.partition(": ") for line in section.split("\n"))}
    try:
        if "CPU part" in facts:
            return f"{0xF0000 | sum(int(facts[name], 0) << bit for name, bit in _MIDR_FIELDS.items()):#018x}"
        model, stepping = int(facts["model"]), int(facts["stepping"])
        return f"{facts['vendor_id']}-{facts['cpu family']}-{model:X}-{stepping:X}"
    except KeyError, ValueError:
        return ""


def _from_modalias(sysfs: Sysfs) -> str:
    """sysfs lacks the stepping, which only matters for telling Skylake servers from Cascade Lake."""
    pattern = r"cpu:type:x86,ven(\w{4})fam([0-9A-F]{4})mod([0-9A-F]{4})"
    match = re.match(pattern, sysfs.read(CPU_DIRECTORY, "modalias") or "")
    if not match or match[1] not in _X86_VENDORS:
        return ""
    return f"{_X86_VENDORS[match[1]]}-{int(match[2], 16)}-{int(match[3], 16):X}"


def cpu_id_matches(pattern: str, cpu_id: str) -> bool:
    """Whether an id fits a row of a mapfile: a regular expression, or the oldest MIDR of a part."""
    if all(re.fullmatch(r"0x[0-9a-f]+", text, re.IGNORECASE) for text in (pattern, cpu_id)):
        oldest, midr = int(pattern, 16), int(cpu_id, 16)
        return oldest & ~_MIDR_VERSION == midr & ~_MIDR_VERSION and midr >= oldest
    # Compiling every row's expression would cost more than the rest of a lookup.
    if not cpu_id.lower().startswith(re.split(r"[^\w-]", pattern)[0][:-1].lower()):
        return False
    return bool(re.fullmatch(f"(?:{as_python_pattern(pattern)})(-[0-9A-F]+)?", cpu_id, re.IGNORECASE))


def as_python_pattern(posix: str) -> str:
    return posix.replace("[:xdigit:]", "0-9A-Fa-f").replace("[:digit:]", "0-9")
