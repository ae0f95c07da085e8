"""The language, ops, targets, rewrites, schedules and plans."""
