"""Inferring classes and the train/test partition from the paths of the directories that contain images."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile

from cilbench.data.sources.base import Subset, parse_subset, select_evaluation_subset
from cilbench.errors import CilbenchError, format_truncated_list

RESERVED_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "jpegimages")  # never class names

PathParts = tuple[str, ...]
LabelAssignment = tuple[str, bool]  # (class name, is_test)


def infer_layout(image_directories: Iterable[str], source_name: str) -> dict[str, LabelAssignment]:
    """Map each directory that belongs to a class to (class name, is_test). Other directories are omitted.

    The layouts are `<subset>/<class>`, `<class>/<subset>` and `<class>`, below any wrapper directories.
    An ambiguous layout raises CilbenchError.

    Args:
        image_directories: The relative POSIX paths of the directories that directly contain images.
        source_name: The source to name in error messages.
    """
    paths = [tuple(directory.split("/")) if directory else () for directory in sorted(image_directories)]
    assignments = _parse_subset_first_layout(paths, source_name) or _parse_class_first_layout(paths, source_name)
    if not assignments:
        raise CilbenchError(
            f"{source_name} has no class directories.\n"
            "Use one directory per class, or pass a CSV with path and label columns."
        )
    _check_class_directories(assignments, source_name)
    return {"/".join(path): assignment for path, assignment in assignments.items()}


def find_ambiguous_directory(assignments: dict[str, LabelAssignment]) -> str | None:
    """Return a directory that has another interpretation if a source may have only one class, or None.

    `sparrow/{2023,2024}/` is one class, but `birds/{owl,wren}/` has the same structure and is two. Likewise,
    `val/wren/` next to class directories is either the class "val" or a validation set.

    Args:
        assignments: The result of `infer_layout`.
    """
    has_test = any(is_test for _, is_test in assignments.values())
    for directory, (label, is_test) in assignments.items():
        if is_test:
            continue
        parts = directory.split("/")
        class_depth = parts.index(label)
        for depth in reversed(range(class_depth)):
            if has_test and parse_subset(parts[depth]):  # The parents of a train/test pair are wrappers.
                break
            if not (parse_subset(parts[depth]) or parts[depth].lower() in RESERVED_DIRECTORY_NAMES):
                return "/".join(parts[: depth + 1])
        if not has_test and parse_subset(label) not in (None, "train") and len(parts) > class_depth + 1:
            return "/".join(parts[: class_depth + 1])
    return None


def find_skipped_classes(image_directories: Iterable[str], assignments: dict[str, LabelAssignment]) -> set[str]:
    """Return the classes of the `<subset>/<class>` and `<class>/<subset>` directories that `infer_layout` omitted.

    Args:
        image_directories: The argument of `infer_layout`.
        assignments: Its result.
    """
    wrapper_names = {*RESERVED_DIRECTORY_NAMES, "unknown"}
    for directory, (label, _) in assignments.items():
        wrapper_names.update(name.lower() for name in takewhile(label.__ne__, directory.split("/")))
    classes = set()
    for directory in set(image_directories) - assignments.keys():
        parts = directory.split("/")
        names = [name for name in parts if not (parse_subset(name) or name.lower() in wrapper_names)]
        if any(map(parse_subset, parts)):
            classes.update(names[:1])
    return classes


def _check_class_directories(assignments: dict[PathParts, LabelAssignment], source_name: str) -> None:
    """Reject a parent of class directories, whose subdirectories would otherwise be merged into one class."""
    children_by_label: dict[str, set[str]] = defaultdict(set)
    for path, (label, _) in assignments.items():
        children_by_label[label].update(path[path.index(label) + 1 :][:1])
    labels = children_by_label.keys()
    has_test = any(parse_subset(label) not in (None, "train") for label in labels)
    for label, children in children_by_label.items():
        is_subset = parse_subset(label) == "train" and len(children) > 1 and (has_test or len(children) >= len(labels))
        if is_subset or label.lower() in RESERVED_DIRECTORY_NAMES or len(children & labels) > 1:
            other_labels = format_truncated_list(sorted(labels - {label})) or "none"
            raise CilbenchError(
                f"In {source_name}, '{label}' does not appear to be a class directory "
                f"(other classes: {other_labels}).\n"
                "Pass the parent of the class directories, or a CSV with path and label columns."
            )


def _parse_subset_first_layout(paths: list[PathParts], source_name: str) -> dict[PathParts, LabelAssignment]:
    """Parse `.../{train,test}/<class>/`. Return an empty dict for any other layout."""
    subsets_by_root: dict[PathParts, dict[Subset, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in paths:
        for depth, name in enumerate(path[:-1]):  # a subset has subdirectories, unlike a class named "train"
            is_unlabeled = path[depth + 1 :] in ((name,), ("unknown",))  # such as test/test/ and test/unknown/
            if (subset := parse_subset(name)) and not is_unlabeled:
                subsets_by_root[path[:depth]][subset].add(name)
    train_roots = [root for root, subsets in subsets_by_root.items() if "train" in subsets]
    roots = [root for root in train_roots if select_evaluation_subset(subsets_by_root[root])]
    outermost_roots = [root for root in roots if not any(root[: len(other)] == other != root for other in roots)]
    if not outermost_roots:
        _check_test_labels(paths, train_roots, source_name)
        return {}
    if len(outermost_roots) > 1:
        names = format_truncated_list("/".join(root) for root in outermost_roots)
        raise CilbenchError(
            f"{source_name} contains several train/test pairs: {names}.\nPass one of these directories."
        )
    [root] = outermost_roots
    subsets = subsets_by_root[root]
    train_names, test_names = subsets["train"], subsets[select_evaluation_subset(subsets) or "test"]
    if len(train_names) > 1 or len(test_names) > 1:
        names = format_truncated_list(sorted(train_names | test_names))
        raise CilbenchError(
            f"{source_name} has several directories for one subset: {names}.\n"
            "Keep one training directory and one test directory."
        )
    train_labels = _map_classes(paths, (*root, *train_names))
    test_labels = _map_classes(paths, (*root, *test_names), known_classes=set(train_labels.values()))
    return {path: (label, path in test_labels) for path, label in (train_labels | test_labels).items()}


def _check_test_labels(paths: list[PathParts], train_roots: list[PathParts], source_name: str) -> None:
    """Reject `train/<class>/` next to an unlabeled `test/`, which would otherwise be parsed as two classes."""
    for root in train_roots:
        children = {path[len(root)] for path in _list_descendants(paths, root)}
        if len(children) > 1 and all(map(parse_subset, children)):
            train_name = min(name for name in children if parse_subset(name) == "train")
            raise CilbenchError(
                f"{source_name} has no test images in class directories.\n"
                f"Move them into class directories, or pass only {'/'.join((*root, train_name))} to split it 80/20."
            )


def _parse_class_first_layout(paths: list[PathParts], source_name: str) -> dict[PathParts, LabelAssignment]:
    """Parse `.../<class>/` or `.../<class>/{train,test}/`."""
    labels = _map_classes(paths, ())
    if len(classes := set(labels.values())) > 1 and all(map(parse_subset, classes)):
        raise CilbenchError(
            f"The directories {format_truncated_list(sorted(classes))} in {source_name} "
            "are not a train/test pair with class subdirectories.\n"
            "Pass the parent of the class directories, or a CSV with path and label columns."
        )
    depth = len(_skip_wrapper_directories(paths, (), ()))
    subsets = {path: parse_subset(path[depth + 1]) if len(path) > depth + 1 else None for path in labels}
    evaluation_subset = select_evaluation_subset(set(subsets.values()))
    if not (evaluation_subset and "train" in subsets.values()):
        return {path: (label, False) for path, label in labels.items()}
    if unassigned := ["/".join(path) for path, subset in subsets.items() if not subset]:
        raise CilbenchError(
            f"Some classes in {source_name} have train and test directories, "
            f"but the images in {format_truncated_list(unassigned)} are in neither."
        )
    return {
        path: (labels[path], subset == evaluation_subset)
        for path, subset in subsets.items()
        if subset in ("train", evaluation_subset)
    }


def _map_classes(paths: list[PathParts], root: PathParts, known_classes: Collection[str] = ()) -> dict[PathParts, str]:
    """Map each path below `root` to its class name. Subdirectories belong to their class."""
    root = _skip_wrapper_directories(paths, root, known_classes)
    return {path: path[len(root)] for path in _list_descendants(paths, root)}


def _skip_wrapper_directories(paths: list[PathParts], root: PathParts, known_classes: Collection[str]) -> PathParts:
    """Descend from `root` while its only child has subdirectories and is not in `known_classes`."""
    while len(children := {path[len(root)] for path in _list_descendants(paths, root)}) == 1:
        child = (*root, *children)
        if child[-1] in known_classes or not _list_descendants(paths, child):
            break
        root = child
    return root


def _list_descendants(paths: list[PathParts], root: PathParts) -> list[PathParts]:
    return [path for path in paths if len(path) > len(root) and path[: len(root)] == root]
