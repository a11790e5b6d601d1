"""A layer imports only the layers that follow it in `LAYERS`, and read-only commands do not import torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_result

import cilbench

LAYERS = [
    "cli", "api", "testing", "kit", "experiment", "methods", "learning", "features", "backbone", "runtime", "reports",
    "data", "results", "source_files", "parallel", "filesystem", "progress", "errors",
]  # fmt: skip
PACKAGE = Path(cilbench.__file__).parent


def test_modules_import_only_lower_layers():
    upward_imports = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*.py"))):
        allowed_layers = LAYERS[LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py")) :]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cilbench"):
                layers = (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)
                upward_imports += [f"{path.name} imports {layer}" for layer in layers if layer not in allowed_layers]
    assert upward_imports == []


@pytest.mark.parametrize("arguments", ["--help", "list", "report", "clean", "report --format html"])
def test_command_does_not_import_torch(arguments):
    make_result(results_directory=Path("results/runs"))
    command = [sys.executable, "-X", "importtime", "-m", "cilbench", *arguments.split()]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "| cilbench\n" in import_log
    assert " torch\n" not in import_log
