"""Other machines' sysfs trees, and the kernel's catalog, made at test time."""
