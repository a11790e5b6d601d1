"""Reading a method class's `version` from its source code, because importing the class would import torch."""

import ast
from importlib.util import find_spec, resolve_name
from pathlib import Path


def read_version(module_name: str, class_name: str) -> int | None:
    """Return the integer literal that a class assigns to `version`, or inherits from its only base class.

    Args:
        module_name: The absolute name of a module that defines the class, or imports it with `from ... import`.
        class_name: The name of the class in that module.

    Returns:
        The version, or None if it cannot be determined without running code.
    """
    try:
        return _resolve_version(module_name, class_name)
    except ImportError, OSError, RecursionError, SyntaxError, ValueError:
        return None


def _resolve_version(module_name: str, class_name: str) -> int | None:
    path = _find_source_file(module_name)
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    for statement in reversed(ast.parse(path.read_bytes()).body):
        if isinstance(statement, ast.ClassDef) and statement.name == class_name:
            return _read_class_version(module_name, statement)
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                if (alias.asname or alias.name) == class_name:
                    source_module = resolve_name("." * statement.level + (statement.module or ""), package)
                    return _resolve_version(source_module, alias.name)
    return None


def _read_class_version(module_name: str, definition: ast.ClassDef) -> int | None:
    for statement in reversed(definition.body):
        match statement:
            case ast.Assign([ast.Name("version")], value) | ast.AnnAssign(ast.Name("version"), _, value):
                return value.value if isinstance(value, ast.Constant) and isinstance(value.value, int) else None
    match definition.bases:
        case [ast.Name(base_name) | ast.Subscript(ast.Name(base_name))]:
            return _resolve_version(module_name, base_name)
    return None


def _find_source_file(module_name: str) -> Path:
    """`find_spec` imports the parents of a submodule, so it is called for the top-level package only."""
    top_level_name, *submodule_names = module_name.split(".")
    if spec := find_spec(top_level_name):
        if spec.origin and not submodule_names:
            return Path(spec.origin)
        for directory in spec.submodule_search_locations or ():
            module_path = Path(directory, *submodule_names)
            for path in (module_path / "__init__.py", module_path.with_suffix(".py")):
                if path.is_file():
                    return path
    raise ModuleNotFoundError(f"No source file for module {module_name}", name=module_name)
