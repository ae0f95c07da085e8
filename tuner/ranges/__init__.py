"""Finds the few schedules that cover a range of sizes.

One row wants another register tile than 500 rows do. So a range is cut into *parts*, each of which is a
workload of its own and is searched like any other, at its largest sizes. The schedule for the whole
range then has a *piece* for each run of sizes in which one of the parts' schedules is the fastest.

| module | holds |
|---|---|
| `parts` | The dim along which a range is cut, and the parts. |
| `joining` | One schedule with pieces, made of the parts' schedules. |
| `cover` | The choice of pieces, and of the sizes between them, from timings. |
| `driver` | A tuning run for a range. |
| `instances` | The tuned range that a workload with fixed sizes lies in. |
"""
