"""Holds one migration script for each revision. A released one never changes."""
