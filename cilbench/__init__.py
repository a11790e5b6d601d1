"""Class-incremental learning on pre-trained Vision Transformers.

Example:
    import cilbench

    cilbench.prepare("cifar100")
    results = cilbench.run(["simplecil", "drl"], "cifar100", split="B0Inc20")
    print(cilbench.report(results))
"""

from cilbench.api import clean, export, learn, plot, predict, prepare, report, run, sweep
from cilbench.errors import CilbenchError
from cilbench.results.io import load_results
from cilbench.results.schema import Result

__all__ = [
    "CilbenchError", "Result", "clean", "export", "learn", "load_results", "plot", "predict", "prepare", "report",
    "run", "sweep",
]  # fmt: skip
