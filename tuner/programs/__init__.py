"""Tunes someone else's program, which a study file says how to build and run.

- `study_file` reads that file, and `templates` fills a configuration into its commands.
- `attempts` builds, runs and checks one configuration, within the limits of `time_limits`.
- `running` is the loop that asks a study, makes an attempt and tells the result.
- `keeper` runs each command in a helper process, `keeper_main`, which leaves no process behind.
"""
