"""perf.data, as perf and simpleperf write it. docs/perf-data.md says which module does what."""
