"""The loop IR as LLVM text, which is how a CPU kernel is compiled.

`printer` writes the functions and their statements, and `syntax` spells types, values and operations.
"""
