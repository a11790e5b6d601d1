"""The Python API behind the CLI. Modules that need torch are imported lazily, because importing it takes seconds."""

from cilbench.api.models import export, learn, predict
from cilbench.api.reports import plot, report
from cilbench.api.runs import clean, prepare, run, sweep

__all__ = ["clean", "export", "learn", "plot", "predict", "prepare", "report", "run", "sweep"]
