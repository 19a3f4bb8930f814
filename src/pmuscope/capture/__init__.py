"""Targets, and the engines that produce slices."""
