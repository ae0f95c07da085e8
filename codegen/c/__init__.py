"""The loop IR as C with the vector extensions of gcc and clang, for the `c` export.

`printer` writes the functions and their statements, `support` writes the typedefs and inline functions
that those use, and `syntax` spells types and constants.
"""
