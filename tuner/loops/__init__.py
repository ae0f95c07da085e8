"""Tuning and lookups for workloads of plain loops.

They use the same search, measurer, finals and database as tensor programs. `choosing` finds schedules by the
estimate alone, `driver` is a tuning run, and `kernel` calls the result.
"""
