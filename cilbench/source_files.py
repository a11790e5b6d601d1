"""Finding and hashing a method file and the local modules that it imports, without running any of them.

A local module is a module or package in the method file's directory, unless an installed one has the same name.
A search path module is any other module on `sys.path` outside the standard library and site-packages.
"""

import ast
import hashlib
import site
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self

from cilbench.filesystem import hash_json

_IMPORT_FUNCTIONS = ("import_module", "__import__")


class SourceFile(NamedTuple):
    path: Path
    content: bytes


@dataclass(frozen=True)
class MethodSources:
    """A snapshot of a method's source code.

    Attributes:
        main_name: The module name of the method file.
        files: The method file and the local modules that it imports, directly or not, by module name.
    """

    main_name: str
    files: dict[str, SourceFile]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the method file `path` and follow its imports, including those inside functions."""
        directory = path.parent
        is_importable = path.stem.isidentifier() and _find_module_file(directory, path.stem) == path
        main_name = path.stem if is_importable else "__method__"
        files: dict[str, SourceFile] = {}
        pending_paths = {main_name: path}
        while pending_paths:
            name, module_path = pending_paths.popitem()
            files[name] = source_file = SourceFile(module_path, module_path.read_bytes())
            for imported_name in _find_imports(directory, source_file) - files.keys():
                imported_path = _find_module_file(directory, imported_name)
                if imported_path and is_local_module(directory, imported_name.partition(".")[0]):
                    pending_paths[imported_name] = imported_path
        return cls(main_name, files)

    @property
    def main_file(self) -> SourceFile:
        return self.files[self.main_name]

    @cached_property
    def version(self) -> str:
        """The hash of the syntax trees. It ignores comments, docstrings, formatting and the method file's path."""
        return hash_sources({"" if name == self.main_name else name: file for name, file in self.files.items()})

    @property
    def legacy_version(self) -> str:
        """The hash of the method file's bytes, which earlier releases stored in results and models."""
        return _hash_bytes(self.main_file.content)

    def matches_version(self, stored_version: int | str) -> bool:
        """Return whether `stored_version` is from these files, ignoring its hash of search path modules."""
        return str(stored_version).partition("+")[0] in (self.version, self.legacy_version)

    def find_search_path_files(self) -> dict[str, SourceFile]:
        """Return the imported search path modules by name. Call it after the method file has extended `sys.path`."""
        directory = self.main_file.path.parent
        imported_names = {name for file in self.files.values() for name in _find_imports(directory, file)}
        pending_names = {name for name in imported_names if not is_local_module(directory, name.partition(".")[0])}
        files: dict[str, SourceFile] = {}
        while pending_names:
            name = pending_names.pop()
            for root in _find_search_path_roots(name.partition(".")[0]):
                if path := _find_module_file(root, name):
                    files[name] = SourceFile(path, path.read_bytes())
                    pending_names |= _find_imports(root, files[name]) - files.keys()
                    break
        return files


def hash_sources(files: Mapping[str, SourceFile]) -> str:
    """Return the hash of the module names and syntax trees of `files`."""
    return hash_json({name: _hash_syntax(file) for name, file in files.items()})


def is_local_module(directory: Path, name: str) -> bool:
    """Return whether the top-level module `name` resolves to `directory` for a method file in that directory."""
    if name == "cilbench" or name in sys.stdlib_module_names or not name.isidentifier():
        return False
    has_file = _find_module_file(directory, name) is not None
    if not has_file and not (directory / name).is_dir():
        return False
    installed_spec = PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()])
    if has_file:
        return not (installed_spec and installed_spec.origin)
    # As in Python, a directory without __init__.py has a lower priority than any regular module.
    return not installed_spec and not ((spec := find_spec(name)) and spec.origin)


def _find_search_path_roots(name: str) -> list[Path]:
    """Return the `sys.path` entries that provide the top-level module `name`, if it is a search path module."""
    if name == "cilbench" or name in sys.stdlib_module_names or not (spec := PathFinder.find_spec(name)):
        return []
    roots = [Path(location).parent for location in spec.submodule_search_locations or [spec.origin or ""]]
    return [root for root in roots if {"site-packages", "dist-packages"}.isdisjoint(root.parts)]


def _find_module_file(directory: Path, name: str) -> Path | None:
    base_path = directory.joinpath(*name.split("."))
    paths = [base_path / "__init__.py", *(Path(f"{base_path}{suffix}") for suffix in (*EXTENSION_SUFFIXES, ".py"))]
    return next((path for path in paths if path.is_file()), None)


def _find_imports(directory: Path, file: SourceFile) -> set[str]:
    """Return the absolute names that `file` may import, and their parents. Some are attributes, not modules."""
    split_names = [name.split(".") for name in _iter_imported_names(directory, file) if name]
    return {".".join(parts[:count]) for parts in split_names for count in range(1, len(parts) + 1)}


def _iter_imported_names(directory: Path, file: SourceFile) -> Iterator[str]:
    package_parts = file.path.parent.relative_to(directory).parts
    for node in ast.walk(_parse_source(file) or ast.Pass()):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                parent_parts = package_parts[: len(package_parts) - level + 1] if level else ()
                parts = [*parent_parts, *(module.split(".") if module else ())]
                yield from (".".join([*parts, alias.name]) for alias in aliases)
                if aliases[0].name == "*":  # A package's __all__ may list submodules.
                    yield from _iter_module_names(directory, directory.joinpath(*parts))
            case ast.Call(ast.Name(callee) | ast.Attribute(_, callee), arguments) if callee in _IMPORT_FUNCTIONS:
                match arguments:
                    case [ast.Constant(str(name))] if not name.startswith(".") and not node.keywords:
                        yield name
                    case _:  # A computed name may refer to any local module.
                        yield from _iter_module_names(directory, directory)


def _iter_module_names(root: Path, directory: Path) -> Iterator[str]:
    """Yield the modules in `directory` and in its subdirectories that contain Python files, relative to `root`."""
    for path in directory.glob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        yield ".".join(parts[:-1] if path.stem == "__init__" and len(parts) > 1 else parts)
    for path in directory.glob("*/"):
        if path.name.isidentifier() and not path.is_symlink() and any(path.glob("*.py")):
            yield from _iter_module_names(root, path)


def _parse_source(file: SourceFile) -> ast.Module | None:
    """Return None for an extension module or invalid source. Importing the latter reports the error."""
    try:
        return ast.parse(file.content, file.path)
    except SyntaxError, ValueError:
        return None


def _hash_syntax(file: SourceFile) -> str:
    return hash_json(_serialize_node(tree)) if (tree := _parse_source(file)) else _hash_bytes(file.content)


def _serialize_node(node: object) -> object:
    """Unlike `ast.dump`, whose format varies, this omits empty fields, so a new Python keeps the same hashes."""
    match node:
        case ast.Constant(value):
            return ascii(value)
        case ast.AST():
            fields = {name: _serialize_node(value) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, {name: value for name, value in fields.items() if value}]
        case list():
            return [_serialize_node(item) for item in node if not _is_docstring_or_pass(item)]
    return node


def _is_docstring_or_pass(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
