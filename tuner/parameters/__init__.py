"""Tunes a space that the caller defines and measures, such as a Triton or CUDA template.

`space` turns the caller's parameters and `constraints` into a space for the search. `study` runs
that search as ask and tell, and `best` is its result. `shared` keeps a server's study in the
database. `report` sums up a study's trials, with each parameter's `effects`.
"""
