"""A method file's version and modules cover the local modules that it imports."""

import json
import sys
from pathlib import Path

import pytest
from helpers import make_result

import cilbench
from cilbench import CilbenchError
from cilbench.filesystem import hash_file
from cilbench.methods.registry import resolve_method
from cilbench.runtime.serialization import load_tensors, save_tensors

METHOD = """
import torch
from cilbench.kit import Attachment, Method, Prototypes, Settings

class Scale(Attachment):
    def tokens(self, block, x):
        return x * get_value()

class Scaled(Method[Settings]):
    def __init__(self, settings, backbone):
        super().__init__(settings, backbone)
        self.prototypes = Prototypes(backbone.width)

    def learn(self, stage):
        self.prototypes.add(stage, stage.images.features(self.backbone.with_attachment(Scale())))

    def scores(self, images):
        return self.prototypes(images.features(self.backbone.with_attachment(Scale())))
"""
IMPORT_STYLES = {
    "module": ("import utils\ndef get_value(): return utils.VALUE", "utils.py"),
    "in function": ("def get_value():\n    from utils import VALUE\n    return VALUE", "utils.py"),
    "lazy": ("lazy from utils import VALUE\ndef get_value(): return VALUE", "utils.py"),
    "transitive": ("from indirect import *\ndef get_value(): return VALUE", "utils.py"),
    "package": ("import package\ndef get_value(): return package.values.VALUE", "package/values.py"),
    "namespace": ("import space.values\ndef get_value(): return space.values.VALUE", "space/values.py"),
    "importlib": ("import importlib\ndef get_value(): return importlib.import_module('utils').VALUE", "utils.py"),
    "computed": ("def get_value(): return __import__('UTILS'.lower()).VALUE", "utils.py"),
}


def write_method(directory, value, style="module"):
    imports, value_path = IMPORT_STYLES[style]
    files = {
        "method.py": imports + METHOD,
        "indirect.py": "from utils import VALUE",
        "package/__init__.py": "from . import values",
        value_path: f"VALUE = {value}",
    }
    for name, source in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(source)
    return f"{directory}/method.py"


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_each_directory_and_edit_gets_its_own_version_and_modules(style):
    cases = [("a", 1), ("b", 2), ("a", 3), ("c", 1)]
    method_infos = [resolve_method(write_method(directory, value, style)) for directory, value in cases]
    assert [sys.modules[info.method_class.__module__].get_value() for info in method_infos] == [1, 2, 3, 1]
    versions = [info.version for info in method_infos]
    assert [versions.index(version) for version in versions] == [0, 1, 2, 0]


def test_version_ignores_comments_docstrings_formatting_and_unused_modules():
    expected = resolve_method(path := write_method("a", 1)).version
    Path(path).write_text('"""Docstring."""\n' + Path(path).read_text().replace("    ", "\t") + "# Comment.\n")
    Path("a/utils.py").write_text("VALUE = (\n    1  # Comment.\n)\n")
    Path("a/indirect.py").write_text("UNUSED = 1")
    assert resolve_method(path).version == expected


def test_installed_modules_have_priority_over_local_files():
    expected = resolve_method(path := write_method("a", 1)).version
    for name in ("torch", "cilbench"):
        Path(f"a/{name}.py").write_text("raise ImportError")
    assert resolve_method(path).version == expected


def test_version_covers_modules_imported_through_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    paths = []
    for value in (1, 2):
        Path(f"{value}/lib").mkdir(parents=True)
        Path(f"{value}/lib/shared_values.py").write_text(f"VALUE = {value}")
        header = "import sys\nsys.path.insert(0, __file__.replace('method.py', 'lib'))\nimport shared_values"
        paths.append(f"{value}/method.py")
        Path(paths[-1]).write_text(header + METHOD)
    first_version = resolve_method(paths[0]).version
    stored_result = make_result(method="method.py", method_version=first_version, method_file=paths[0])
    assert "has changed" not in str(cilbench.report([stored_result]))
    with pytest.raises(CilbenchError, match="has imported it from"):
        resolve_method(paths[1])
    del sys.modules["shared_values"]
    local_hash, search_path_hash = resolve_method(paths[1]).version.split("+")
    assert (first_version.startswith(local_hash), first_version.endswith(search_path_hash)) == (True, False)
    Path("2/lib/shared_values.py").write_text("VALUE = 3")
    with pytest.raises(CilbenchError, match="Restart Python"):
        resolve_method(paths[1])


def test_editing_local_module_invalidates_result_and_features(run_method):
    assert run_method(path := write_method("a", 1)).last > 80
    write_method("a", 0)
    assert "method.py has changed since" in str(cilbench.report())
    assert run_method(path).last == pytest.approx(20)  # All images have the same feature, and there are five classes.


def test_model_and_result_stored_with_file_hash_still_load(run_method, image_directory):
    model_path = cilbench.export(run_method(path := write_method("a", 1)), "model.safetensors")
    file_hash, (tensors, metadata) = hash_file(Path(path)), load_tensors(model_path)
    version = json.dumps(resolve_method(path).version)
    [key] = [key for key, value in metadata.items() if version in value]
    save_tensors(model_path, tensors, **metadata | {key: metadata[key].replace(version, json.dumps(file_hash))})
    stored_result = make_result(method="method.py", method_version=file_hash, method_file=path)
    assert len(cilbench.predict(model_path, image_directory / "test", method=path)) == 20
    assert "has changed" not in str(cilbench.report([stored_result]))
    Path(path).write_text(Path(path).read_text() + "x = 1")
    assert "method.py has changed" in str(cilbench.report([stored_result]))
    with pytest.raises(CilbenchError, match=f"version {file_hash}"):
        cilbench.predict(model_path, image_directory / "test", method=path)
