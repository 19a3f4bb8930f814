"""Counter budgets, sets and schedules. Nothing here opens an event."""
