"""Runs compiled GPU code on an NVIDIA device, through CuPy.

loader     loads a `GpuBinary` and launches its kernels
binary     a compiled kernel as plain data
calling    calls a kernel quickly, on arrays that need no conversion
arguments  checks and converts any other arrays, or says what is wrong with them
arrays     one interface to CuPy's and PyTorch's arrays and streams
graphs     captures a CUDA graph with parallel branches
memory     device memory that belongs to neither library, and copies to and from it
device     imports CuPy, and identifies and selects the device
"""
