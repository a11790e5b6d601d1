"""The parts of an attachment that enter its cache key."""

import copyreg
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from cilbench.filesystem import hash_file, hash_json
from cilbench.runtime.serialization import hash_tensors

_LIBRARY_PACKAGES = {"torch", "timm", "numpy", "pydantic", "cilbench", *sys.stdlib_module_names}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, slice, range, torch.dtype, type(None), type(...))


def describe_attachment(attachment: nn.Module) -> list[object]:
    """Return JSON-serializable values that describe the computation of `attachment`, apart from its state dict.

    They cover its repr, and each submodule's attributes, non-persistent buffers, forward hooks and source code.
    If a value cannot be inspected, the description is random, so that no cache entry matches it.
    """
    try:
        return list(_iter_key_parts(attachment, ()))
    except RecursionError:
        return [uuid4().hex]


def _iter_key_parts(root: nn.Module, ancestor_ids: tuple[int, ...]) -> Iterator[object]:
    """Parts that built-in attachments lack are yielded only if present, which keeps their stored keys valid."""
    yield re.sub(r" \(cuda:\d+\)\]", "]", repr(root))  # ParameterDict and ParameterList print the device.
    ancestor_ids += tuple(map(id, root.modules()))
    has_external_module = any(_is_external(type(module)) for module in root.modules())
    for module_name, module in root.named_modules():
        attributes = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        if has_external_module or _get_package(type(module)) == "cilbench":
            yield {name: _describe_value(value, ancestor_ids) for name, value in attributes.items()}
            state = {}
        else:  # The repr covers the configuration of a torch or timm module.
            state = {name: value for name, value in attributes.items() if _contains_tensor(value)}
        state |= {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}
        if module._forward_pre_hooks or module._forward_hooks:
            state["forward hooks"] = [list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())]
        if _is_external(type(module)):
            state["module class"] = type(module)
        if state:
            yield [module_name, _describe_value(state, ancestor_ids)]


def _describe_value(value: Any, ancestor_ids: tuple[int, ...]) -> object:
    """Describe `value` by content. `ancestor_ids` identifies the objects being described, to end reference cycles."""
    if type(value) in _SCALAR_TYPES:
        return repr(value)
    if id(value) in ancestor_ids:
        return ["reference", ancestor_ids.index(id(value))]

    def describe_items(*items: object) -> list[object]:
        return [_describe_value(item, (*ancestor_ids, id(value))) for item in items]

    match value:
        case Tensor():
            return hash_tensors({"": value.to_dense()})
        case nn.Module():
            return [*_iter_key_parts(value, ancestor_ids), hash_tensors(value.state_dict())]
        case torch.device():
            return value.type
        case torch.Generator():
            return describe_items(value.get_state())
        case list() | tuple() if type(value) in (list, tuple):
            return [type(value).__name__, *describe_items(*value)]
        case dict() if type(value) is dict:
            return ["dict", *describe_items(*value.keys(), *value.values())]
        case set() | frozenset():
            return ["set", *sorted(map(hash_json, describe_items(*value)))]
        case ModuleType():
            return value.__name__ if value.__name__.partition(".")[0] in _LIBRARY_PACKAGES else _hash_source(value)
        case type() | FunctionType():
            return describe_items(*_get_definition_parts(value))
        case CodeType():
            return describe_items(value.co_code, value.co_consts, value.co_names)
        case MethodType():
            return describe_items(value.__func__, value.__self__)
        case BuiltinFunctionType():
            return describe_items(value.__module__, value.__qualname__, value.__self__)
        case staticmethod() | classmethod():
            return describe_items(value.__func__)
        case property():
            return describe_items(value.fget)
    if _get_package(type(value)) == "cilbench" and hasattr(value, "fingerprint"):  # Such as the backbone.
        return value.fingerprint
    try:  # The pickle protocol exposes the complete state of arrays, dataclasses, partial functions and the like.
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # __reduce_ex__ may raise any type.
        return uuid4().hex
    if isinstance(reduced, str):
        return describe_items(reduced, getattr(value, "__wrapped__", None))
    return describe_items(*(list(part) if isinstance(part, Iterator) else part for part in reduced))


def _get_definition_parts(definition: type | FunctionType) -> list[object]:
    """Return the values that determine the behavior of a class or a function."""
    module = sys.modules.get(definition.__module__)
    parts: list[object] = [definition.__qualname__, module]
    has_source_file = hasattr(module, "__file__")  # False in a notebook.
    if isinstance(definition, FunctionType):
        parts += [definition.__code__, definition.__defaults__, definition.__kwdefaults__]
        parts += [cell.cell_contents for cell in definition.__closure__ or () if cell != CellType()]  # Not empty.
        if not has_source_file:
            parts += [definition.__globals__.get(name) for name in definition.__code__.co_names]
    elif _is_external(definition):
        parts += definition.__bases__
        for name, value in vars(definition).items():
            if isinstance(value, FunctionType | staticmethod | classmethod | property):
                parts += [] if has_source_file and "<locals>" not in definition.__qualname__ else [name, value]
            elif not name.startswith("__") and (type(value) in (*_SCALAR_TYPES, list, tuple, dict, Tensor)):
                parts += [name, value]
    return parts


@cache  # A module keeps running the code that it was imported with, even if its file is edited.
def _hash_source(module: ModuleType) -> str:
    package_name, _, submodule_name = module.__name__.partition(".")
    package = sys.modules.get(package_name)
    if source_hash := getattr(package, "__source_hash__", None):  # Set for a method file and its local modules.
        return hash_json(source_hash, submodule_name)
    paths = [path for directory in getattr(package, "__path__", ()) for path in sorted(Path(directory).rglob("*.py"))]
    return hash_json(
        submodule_name, [hash_file(path) for path in (Path(getattr(module, "__file__", None) or ""), *paths)]
    )


def _contains_tensor(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_contains_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_external(cls: type) -> bool:
    return _get_package(cls) not in _LIBRARY_PACKAGES
