"""Estimates, error bars, sums and timelines, as pure functions of slices."""
