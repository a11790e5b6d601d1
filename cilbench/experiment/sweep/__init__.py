"""Sweeps: parsing a grid of runs, and executing it in this process, on worker processes or on Slurm."""

from pathlib import Path


def list_builtin_sweeps() -> dict[str, Path]:
    """Return the TOML file of each built-in sweep, by name."""
    return {path.stem: path for path in sorted(Path(__file__).with_name("named").glob("*.toml"))}
