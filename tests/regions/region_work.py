"""Work whose counts are known, and ways to look at the results."""

import mmap
import os

GETPPID = "syscalls:sys_enter_getppid"
ANY_CALL = "raw_syscalls:sys_enter"


def call(times):
    for _ in range(times):
        os.getppid()


def fresh_pages(count):
    pages = mmap.mmap(-1, count * mmap.PAGESIZE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def touch(pages):
    for offset in range(0, len(pages), mmap.PAGESIZE):
        pages[offset] = 1


def by_region(counters, event=GETPPID, column="value"):
    return {row["region"]: row[column] for row in counters.summary().to_pylist() if row["name"] == event}


def total(counters, event=GETPPID):
    return next(row["value"] for row in counters.totals().to_pylist() if row["name"] == event)
