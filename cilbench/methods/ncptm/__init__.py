"""NC-PTM (Wei et al., "Compress to One Point: Neural Collapse for Pre-Trained Model-Based
Class-Incremental Learning", AAAI 2025).

An adapter is tuned in the first stage and frozen. In every stage, a small network then learns to map each class's
real or replayed features to its vector of a simplex ETF.

The paper's schedule overfits small classes, so the defaults use dropout, fewer epochs and a new network per stage.
docs/ncptm.md gives the evidence.
"""

from cilbench.methods.ncptm.method import ClassMemoryNCPTM, FullMemoryNCPTM

__all__ = ["ClassMemoryNCPTM", "FullMemoryNCPTM"]
