"""Structures and constants against the kernel's C headers."""

import ctypes
import subprocess

from support import compile_c

from pmuscope.linux import abi, syscalls

NEWER_THAN_THE_HEADERS = {"aux_action", "config3", "reserved_2", "ATTR_SIZE_VER8", "_user_time"}


def evaluate_in_c(expressions, directory):
    lines = "".join(f'printf("%llu\\n", (unsigned long long)({expression}));\n' for expression in expressions)
    headers = ("linux/perf_event.h", "linux/hw_breakpoint.h", "stddef.h", "stdio.h", "sys/syscall.h")
    source = directory / "oracle.c"
    source.write_text("".join(f"#include <{name}>\n" for name in headers) + f"int main(void) {{ {lines} }}")
    return list(map(int, subprocess.check_output([compile_c(source, directory)]).split()))


def test_constants(tmp_path):
    names = [
        name for name in vars(abi) if name.isupper() and name[0] != "_" and name not in NEWER_THAN_THE_HEADERS
    ]
    in_c = [name if name.startswith("HW_BREAKPOINT") else f"PERF_{name}" for name in names]
    assert dict(zip(names, evaluate_in_c(in_c, tmp_path), strict=True)) == {
        name: getattr(abi, name) for name in names
    }


def test_field_offsets(tmp_path):
    structures = {"perf_event_attr": abi.PerfEventAttr, "perf_event_mmap_page": abi.PerfEventMmapPage}
    ours = {
        f"offsetof(struct {name}, {field[0]})": getattr(structure, field[0]).offset
        for name, structure in structures.items()
        for field in structure._fields_
        if len(field) == 2 and field[0] not in NEWER_THAN_THE_HEADERS
    }
    assert evaluate_in_c(ours, tmp_path) == list(ours.values())
    assert ctypes.sizeof(abi.PerfEventAttr) == abi.ATTR_SIZE_VER8


def test_flag_bits(tmp_path):
    flags = [field[0] for field in abi.PerfEventAttr._fields_ if len(field) == 3]
    in_c = [f"((__u64 *)&(struct perf_event_attr){{.{flag} = 1}})[5]" for flag in flags]
    ours = [int.from_bytes(bytes(abi.PerfEventAttr(**{flag: 1}))[40:48], "little") for flag in flags]
    assert evaluate_in_c(in_c, tmp_path) == ours


def test_system_call_numbers(tmp_path):
    numbers = syscalls._NUMBERS[syscalls._MACHINE]
    assert evaluate_in_c([f"SYS_{name}" for name in numbers], tmp_path) == list(numbers.values())
