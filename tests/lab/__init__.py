"""The arm64 lab: tests that run pmuscope on real kernels in QEMU. See docs/lab.md."""
