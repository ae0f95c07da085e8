"""Running the queue's jobs, in a process that answers no requests."""
