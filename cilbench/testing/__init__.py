"""Conformance checks for custom methods. Every built-in method passes them, and they need no network."""

from cilbench.testing.checks import check_method

__all__ = ["check_method"]
