"""The slice schema and its file."""
