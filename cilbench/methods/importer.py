"""Importing a method file and its local modules into a private package.

`import utils` in such a module resolves to `<package>.utils`, so each method gets its own `utils`, and an edited
method gets new modules. The code that runs is the snapshot that was hashed, even if a file changes during a run.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cilbench.errors import CilbenchError
from cilbench.filesystem import hash_json
from cilbench.source_files import MethodSources, SourceFile, hash_sources, is_local_module

_search_path_hashes: dict[Path, str] = {}  # The source hash of each search path module when it was first seen.


def import_method_file(sources: MethodSources) -> tuple[ModuleType, str]:
    """Return the module of the method file in `sources`, and the method's version.

    Each snapshot is executed once per process. The version is `sources.version`, followed by "+" and the hash of
    the search path modules if there are any.
    """
    package_name = "cilbench_method_" + hash_json(
        {name: [str(file.path), file.content.hex()] for name, file in sources.files.items()}
    )
    if package_name not in sys.modules:
        package = module_from_spec(ModuleSpec(package_name, None, is_package=True))
        package.__path__.append(str(sources.main_file.path.parent))
        sys.modules[package_name] = package
        sys.meta_path.insert(0, _PackageImporter(package_name, sources))
    module, version = importlib.import_module(f"{package_name}.{sources.main_name}"), sources.version
    if search_path_files := sources.find_search_path_files():
        for name, file in search_path_files.items():
            _check_imported_module(name, file)
        version += f"+{hash_sources(search_path_files)}"
    vars(sys.modules[package_name])["__source_hash__"] = version  # Enters the cache keys of its attachments.
    return module, version


def _check_imported_module(name: str, file: SourceFile) -> None:
    """Python imports a search path module once per process, so the code that runs must still match `file`."""
    path, source_hash = file.path.resolve(), hash_sources({"": file})
    imported_path = Path(getattr(sys.modules.get(name), "__file__", None) or path).resolve()
    if imported_path != path:
        raise CilbenchError(
            f"Module {name} resolves to {path}, but this process has imported it from {imported_path}.\n"
            "Run the methods in separate commands, or move each module into its method file's directory."
        )
    if _search_path_hashes.setdefault(path, source_hash) != source_hash:
        raise CilbenchError(f"{path} has changed since this process imported it.\nRestart Python.")


class _PackageImporter:
    """The meta path finder of one private package, and the `__import__` function of its modules."""

    def __init__(self, package_name: str, sources: MethodSources) -> None:
        self._prefix, self._sources = f"{package_name}.", sources
        self._is_local_by_name: dict[str, bool] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        # importlib.import_module does not call __import__, so the package's modules get a proxy of importlib.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=lambda name, package=None: importlib.import_module(self._resolve_name(name), package),
            __getattr__=lambda name: getattr(importlib, name),
        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        file = self._sources.files.get(name.removeprefix(self._prefix)) if name.startswith(self._prefix) else None
        if file is None or file.path.suffix.lower() != ".py":
            return None
        loader: Any = _SnapshotLoader(name, file, self._builtins)  # The stubs' protocol requires `load_module`.
        return spec_from_file_location(name, file.path, loader=loader)

    def _resolve_name(self, name: str) -> str:
        top_level_name = name.partition(".")[0]
        if top_level_name not in self._is_local_by_name:
            directory = self._sources.main_file.path.parent
            self._is_local_by_name[top_level_name] = is_local_module(directory, top_level_name)
        return self._prefix + name if self._is_local_by_name[top_level_name] else name

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        resolved_name = name if level else self._resolve_name(name)
        module = builtins.__import__(resolved_name, globals, locals, fromlist, level)
        if resolved_name != name and not fromlist:  # `import a.b` binds a, not the private package.
            return sys.modules[self._prefix + name.partition(".")[0]]
        return self._importlib if module is importlib else module


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, file: SourceFile, module_builtins: dict[str, Any]) -> None:
        super().__init__(name, str(file.path))
        self._content, self._builtins = file.content, module_builtins

    def get_code(self, fullname: str) -> CodeType:
        """Bypass the bytecode cache, which can miss an edit made within the same second."""
        return compile(self._content, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
