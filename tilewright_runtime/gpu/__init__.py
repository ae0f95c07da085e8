"""Runs compiled GPU code on an NVIDIA device, through CuPy.

loader   loads a `GpuBinary` and launches its kernels
binary   a compiled kernel as plain data
arrays   one interface to CuPy's and PyTorch's arrays and streams
device   imports CuPy, and identifies the device
"""
