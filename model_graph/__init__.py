"""A model as a graph of operators, whichever framework it came from, and its fused workloads."""
