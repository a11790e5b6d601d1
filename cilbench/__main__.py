"""The entry point of `python -m cilbench`."""

from cilbench.cli import main

main()
