"""GPU counters as sources of slices. Nothing here is imported until a GPU event or file is asked for."""
