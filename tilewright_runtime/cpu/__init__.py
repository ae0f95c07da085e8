"""Running generated code in this process. Measuring and `Kernel` share all of it."""
