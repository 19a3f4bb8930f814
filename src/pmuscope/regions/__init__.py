"""Counting at the edges of a program's own regions."""
