"""NVIDIA's counters, through the CUPTI library."""
