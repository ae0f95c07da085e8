"""Files that list the workloads of a batch."""
