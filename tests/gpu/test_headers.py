"""Numbers and layouts against the headers of libdrm, Linux and CUPTI, by compiling assertions."""

import ctypes
import glob
import importlib.metadata
import re
import subprocess

from support import lacking, need_tool

from pmuscope.gpu.intel import reports
from pmuscope.gpu.nvidia import abi
from pmuscope.linux import drm, drm_i915, drm_xe


def check(prelude, claims, *flags):
    source = prelude + "".join(
        f"\nstatic_assert({left} == {right}, {left!r});".replace("'", '"') for left, right in claims
    )
    command = [need_tool("g++"), "-x", "c++", "-fsyntax-only", "-include", "stddef.h", *map(str, flags), "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def header(*patterns):
    found = [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    return found[-1] if found else lacking(f"the header {patterns[0]}")


def layout_claims(structure, c_name):
    for name, kind in structure._fields_:
        yield f"offsetof({c_name}, {name})", getattr(structure, name).offset
        if name != "near_mem_regions":  # it stands for the rest of its structure
            yield f"sizeof((({c_name} *)0)->{name})", ctypes.sizeof(kind)
    yield f"sizeof({c_name})", ctypes.sizeof(structure)


def claims_of(module, driver, text):
    """Every public constant and structure of a driver's module, under its name in the header."""
    for name, value in vars(module).items():
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            yield from layout_claims(value, f"struct drm_{driver}" + re.sub("[A-Z]", r"_\g<0>", name).lower())
        elif isinstance(value, int) and name.isupper() and name[0] != "_" and name != "LIST_HEADER_BYTES":
            prefix = driver.upper()
            spellings = [f"DRM_{prefix}_{name}", f"{prefix}_{name}", f"DRM_IOCTL_{prefix}_{name[6:]}"]
            yield (
                next(
                    one
                    for one in spellings[:: -1 if name.startswith("IOCTL") else 1]
                    if re.search(rf"\b{one}\b", text)
                ),
                value,
            )


def kernel_header(name):
    """Debian 12's libdrm has no xe_drm.h, and its i915_drm.h predates Meteor Lake."""
    return header(f"/usr/src/linux-headers-6.1[2-9]*/include/uapi/drm/{name}", f"/usr/include/drm/{name}")


def i915_claims():
    yield from [
        ("I915_PERF_IOCTL_ENABLE", drm.STREAM_ENABLE),
        ("DRM_I915_PERF_RECORD_SAMPLE", reports.SAMPLE),
    ]
    yield "DRM_I915_PERF_RECORD_OA_REPORT_LOST", reports.REPORT_LOST
    yield "DRM_I915_PERF_RECORD_OA_BUFFER_LOST", reports.BUFFER_LOST
    yield "sizeof(drm_i915_perf_record_header)", reports.RECORD_HEADER.size
    yield "offsetof(drm_i915_query_topology_info, eu_stride)", 14
    for one in reports.FORMATS[:4]:
        yield f"I915_{'OAM' if one is reports.MPEC8 else 'OA'}_FORMAT_{one.name}", one.i915_id
    with open(kernel_header("i915_drm.h")) as file:
        yield from claims_of(drm_i915, "i915", file.read())


def test_i915_against_linux():
    check(f'#define __user\n#include "{kernel_header("i915_drm.h")}"', i915_claims())


def test_i915_against_libdrm():
    path = header("/usr/include/libdrm/i915_drm.h")
    newer = re.compile("OA_TIMESTAMP|OA_ENGINE|A24u40|MPEC8")
    check(f'#include "{path}"', [claim for claim in i915_claims() if not newer.search(claim[0])])


def test_xe_against_linux():
    with open(path := kernel_header("xe_drm.h")) as file:
        claims = list(claims_of(drm_xe, "xe", file.read()))
    claims += [
        ("DRM_XE_OBSERVATION_IOCTL_ENABLE", drm.STREAM_ENABLE),
        ("DRM_XE_OA_EXTENSION_SET_PROPERTY", 0),
    ]
    claims += [("offsetof(drm_xe_query_engines, engines)", drm_xe.LIST_HEADER_BYTES)]
    claims += [("offsetof(drm_xe_query_gt_list, gt_list)", drm_xe.LIST_HEADER_BYTES)]
    kinds = {reports.A32U40: "OAG", reports.A24U40: "OAG", reports.MPEC8: "OAM_MPEC", reports.PEC64: "PEC"}
    claims += [(f"DRM_XE_OA_FMT_TYPE_{kind}", one.xe_stream_id & 0xFF) for one, kind in kinds.items()]
    check(f'#define __user\n#include "{path}"', claims)


def test_cupti_against_its_wheel(tmp_path, cupti_installed):
    include = importlib.metadata.distribution("nvidia-cuda-cupti").locate_file("nvidia/cu13/include")
    names = [
        f"cupti_{name}.h"
        for name in ("target", "profiler_target", "profiler_host", "pmsampling", "range_profiler")
    ]
    text = "".join((include / name).read_text() for name in names)
    # CUDA's own header is in another wheel, and only these handles are needed from it.
    (tmp_path / "cuda.h").write_text("typedef struct CUctx_st *CUcontext; typedef int CUdevice;\n")
    claims = []
    for call in abi.CALLS:
        c_name = re.search(rf"CUPTIAPI cupti{call}\(\s*(\w+)", text)[1]
        structure, size = abi.structure(call)
        claims += [*layout_claims(structure, c_name), (f"{c_name}_STRUCT_SIZE", size)]
    camel = {"USER_RANGE": "UserRange", "USER_REPLAY": "UserReplay"}
    claims += [
        (f"CUPTI_{camel.get(name, name)}", value) for name, value in vars(abi).items() if type(value) is int
    ]
    check("".join(f"#include <{name}>\n" for name in names), claims, "-I", include, "-I", tmp_path)
