"""Compiles a whole model into one native program."""
