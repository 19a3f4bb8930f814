"""What differs between Intel's GPUs, and the variables that their metric equations ask for."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from pmuscope.errors import FormatError
from pmuscope.gpu.intel.reports import A24U40, A32U40, A45, PEC64, ReportFormat


@dataclass(frozen=True)
class Platform:
    chipset: str  # as in the names of Intel's files: oa-sklgt2.xml
    version: float  # of the graphics hardware
    pci_ids: str = ""  # a regular expression over four hex digits
    threads_per_eu: int = 7

    @property
    def report_format(self) -> ReportFormat:
        formats = ((20, PEC64), (12.5, A24U40), (8, A32U40), (0, A45))
        return next(one for since, one in formats if self.version >= since)

    @property
    def timestamp_ratio(self) -> int:
        """How much faster the reports' timestamp runs than the command streamer's, as usually set up."""
        return 2 if 12.5 <= self.version < 20 else 1

    @property
    def usual_hz(self) -> int:
        """Of the reports' timestamp. It is enough to plan with; the driver has the last word."""
        is_big_gen9 = self.version == 9 and self.threads_per_eu == 7
        return 12_500_000 if self.version < 9 else 12_000_000 if is_big_gen9 else 19_200_000

    @property
    def context_valid_mask(self) -> int:
        """The bit of a report's first word that vouches for its context id; 0 where the id speaks for itself."""
        return 0 if self.version >= 12 else 1 << 25 if self.version < 9 else 1 << 16

    @property
    def trigger_mask(self) -> int:
        """The bits of a report's first word which say that a command asked for it."""
        return 0 if self.version < 8 else 3 << 20 | (self.version >= 12) << 25


PLATFORMS = (
    Platform("hsw", 7.5, "0[4acd][012][26abe]"),
    Platform("bdw", 8, "16[0-3][26abde]"),
    Platform("chv", 8, "22b[0-3]"),
    Platform("sklgt2", 9, "191[26abde]|1921"),
    Platform("sklgt3", 9, "192[367abd]"),
    Platform("sklgt4", 9, "193[2abd]"),
    Platform("bxt", 9, "[015]a8[45]", 6),
    Platform("glk", 9, "318[45]", 6),
    Platform("kblgt2", 9, "591[267a-e]|5921|87c0"),
    Platform("kblgt3", 9, "592[367]"),
    Platform("cflgt2", 9, "3e9[12468ab]|3ea[039]|87ca|9b41|9b[cef]."),
    Platform("cflgt3", 9, "3ea[25-8]"),
    Platform("cnl", 10, "5a[45]."),
    Platform("icl", 11, "8a[57]."),
    Platform("ehl", 11, "4[5e][4-7]."),
    Platform("tglgt1", 12, "9a6[08]|9a70"),
    Platform("tglgt2", 12, "9a[45cdf].|9a78"),
    Platform("rkl", 12, "4c[89]."),
    Platform("dg1", 12.1, "490[5-9]"),
    Platform("adl", 12, "46..|a7.."),
    Platform("acmgt1", 12.55, "56a[56]|56b[01a-d]|569[345]|56c1", 8),
    Platform("acmgt2", 12.55, "56a[34]|56b[23]|569[67]", 8),
    Platform("acmgt3", 12.55, "56a[012]|56b[ef]|569[012]|56c[02]", 8),
    Platform("pvc", 12.6, "0b[6de].", 8),
    Platform("mtlgt2", 12.7, "7d4[015]|7d6[07]|b640", 8),
    Platform("mtlgt3", 12.7, "7d[5d][15]", 8),
    Platform("lnl", 20, "64[2ab]0", 8),
    Platform("bmg", 20, "e2[012].", 8),
    Platform("ptl", 30, "b0[89ab].", 10),
)
_CORES_PER_SLICE = 4  # from Xe-HPG on, where the drivers show all cores as one slice


def platform_of(pci_id: int) -> Platform | None:
    return next((one for one in PLATFORMS if re.fullmatch(one.pci_ids, f"{pci_id:04x}")), None)


def parse_topology(data: bytes) -> dict[tuple[int, int], int]:
    """The number of EUs in each (slice, subslice), from i915's drm_i915_query_topology_info."""
    if len(data) < 16:
        raise FormatError("its topology record is cut short")
    _, slices, subslices, eus, subslice_at, subslice_stride, eu_at, eu_stride = struct.unpack_from(
        "<8H", data
    )
    if slices > 64 or subslices > 256 or eus > 64:
        raise FormatError("its topology is larger than the limit of 64 slices, 256 subslices and 64 EUs each")

    def mask(offset: int, bits: int) -> int:
        return int.from_bytes(data[16 + offset : 16 + offset + (bits + 7) // 8], "little") % (1 << bits)

    return {
        (s, t): mask(eu_at + (s * subslices + t) * eu_stride, eus).bit_count()
        for s in set_bits(mask(0, slices))
        for t in set_bits(mask(subslice_at + s * subslice_stride, subslices))
    }


def set_bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


@dataclass(frozen=True)
class Gpu:
    """One device, live or as a recording describes it."""

    name: str
    platform: Platform
    timestamp_hz: int  # of the reports
    eus: Mapping[tuple[int, int], int]  # in each (slice, subslice)
    revision: int = 0
    min_hz: int | None = None
    max_hz: int | None = None
    unit_counts: Mapping[str, int] = field(default_factory=dict)  # more variables, where the driver tells

    def variables(self) -> dict[str, int]:
        """The values of the equations' `$Names`. Those of absent units, such as GtSlice3, are left out."""
        width = 8 if self.platform.version >= 11 else 3
        slice_mask = sum({1 << s for s, _ in self.eus})
        subslice_mask = sum({1 << s * width + t for s, t in self.eus})
        cores = list(self.eus)
        if self.platform.version >= 12.5 and slice_mask == 1:
            cores = [divmod(t, _CORES_PER_SLICE) for _, t in cores]
        values = {
            "GpuTimestampFrequency": self.timestamp_hz,
            "GpuMinFrequency": self.min_hz,
            "GpuMaxFrequency": self.max_hz,
            "EuCoresTotalCount VectorEngineTotalCount": sum(self.eus.values()),
            "EuSlicesTotalCount": slice_mask.bit_count(),
            "SliceTotalCount": len({s for s, _ in cores}),
            "EuSubslicesTotalCount EuDualSubslicesTotalCount XeCoreTotalCount": len(cores),
            "EuThreadsCount VectorEngineThreadsCount": self.platform.threads_per_eu,
            "SliceMask GtSliceMask XeCoreMask GtXeCoreMask": slice_mask,
            "SubsliceMask GtSubsliceMask DualSubsliceMask GtDualSubsliceMask": subslice_mask,
            "SkuRevisionId": self.revision,
            "QueryMode": 0,
        }
        for s, t in cores:
            values[f"GtSlice{s} GtSlice{s}XeCore{t} GtSlice{s}DualSubslice{t}"] = 1
            values[f"GtXeCore{s * _CORES_PER_SLICE + t}"] = 1
        named = {
            name: value for names, value in values.items() for name in names.split() if value is not None
        }
        return named | dict(self.unit_counts)
