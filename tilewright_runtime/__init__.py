"""Loads and calls compiled code."""
