"""Runs the command line as `python -m tilewright`."""

from tilewright.cli.main import main

main()
