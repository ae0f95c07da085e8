"""Runs the jobs of the service's queue, in a process that answers no requests.

`process` starts that process and keeps it alive. In it, the `runner` claims jobs for the hardware
that is free, and each job gets an `execution` in a thread of its own.
"""
