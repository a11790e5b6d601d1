"""Property tests for inferring classes and subsets from directory paths."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench import CilbenchError
from cilbench.data.sources.layout import infer_layout

# The three alphabets are disjoint, and none can generate a subset name or a reserved name.
class_lists = st.lists(st.text("abcAB01 é鳥", min_size=1, max_size=4), min_size=2, max_size=5, unique=True)
wrapper_paths = st.lists(st.text("wxyz", min_size=1, max_size=3), max_size=3)
subdirectory_paths = st.lists(st.text("jkq", min_size=1, max_size=2), max_size=2)

train_names = st.sampled_from(["train", "Train", "TRAINING", "TrainSet", "seg_train", "train2017"])
test_subset_names = st.sampled_from(["test", "Test", "TESTING", "TestSet", "seg_test"])
validation_names = st.sampled_from(["val", "Valid", "validation", "dev", "eval"])
layout_patterns = st.sampled_from(["{subset}/{label}", "{label}/{subset}"])


def join_path(*parts):
    return "/".join(parts)


@given(class_lists, wrapper_paths, st.data())
def test_unsplit_layout_labels_subdirectories_with_their_class(classes, wrapper, data):
    expected = {
        join_path(*wrapper, label, *subdirectory): (label, False)
        for label in classes
        for subdirectory in data.draw(st.lists(subdirectory_paths, min_size=1, max_size=3))
    }
    assert infer_layout(expected.keys(), "source") == expected


@given(class_lists, wrapper_paths, layout_patterns, train_names, test_subset_names | validation_names, st.data())
def test_split_layout_recovers_classes_and_subsets(classes, wrapper, pattern, train_name, test_name, data):
    # <class>/<subset>/<subdirectory> is indistinguishable from one train/test pair per class.
    subdirectories = subdirectory_paths if pattern.startswith("{subset}") else st.just([])
    test_classes = data.draw(st.lists(st.sampled_from(classes), min_size=1, unique=True))
    expected = {
        join_path(*wrapper, pattern.format(subset=subset, label=label), *data.draw(subdirectories)): (label, is_test)
        for subset, labels, is_test in [(train_name, classes, False), (test_name, test_classes, True)]
        for label in labels
    }
    assert infer_layout(expected.keys(), "source") == expected


@given(class_lists, wrapper_paths, layout_patterns, train_names, test_subset_names, validation_names)
def test_validation_set_and_top_level_images_are_skipped(
    classes, wrapper, pattern, train_name, test_name, validation_name
):
    def make_paths(subset):
        return {join_path(*wrapper, pattern.format(subset=subset, label=label)): label for label in classes}

    expected = {
        path: (label, subset == test_name)
        for subset in (train_name, test_name)
        for path, label in make_paths(subset).items()
    }
    assert infer_layout({*expected, *make_paths(validation_name), "", join_path(*wrapper)}, "source") == expected


@given(class_lists, wrapper_paths, train_names, test_subset_names, st.sampled_from(["{0}", "{0}/{0}", "{0}/unknown"]))
def test_unlabeled_test_set_is_rejected(classes, wrapper, train_name, test_name, test_pattern):
    paths = [join_path(*wrapper, train_name, label) for label in classes]
    with pytest.raises(CilbenchError, match="no test images in class directories"):
        infer_layout([*paths, join_path(*wrapper, test_pattern.format(test_name))], "source")


@given(class_lists, wrapper_paths, train_names, test_subset_names)
def test_multiple_train_test_pairs_are_rejected(classes, wrapper, train_name, test_name):
    paths = [
        join_path(*wrapper, version, subset, label)
        for version in ("v1", "v2")
        for subset in (train_name, test_name)
        for label in classes
    ]
    with pytest.raises(CilbenchError, match=r"several train/test pairs: [w-z/]*v1, [w-z/]*v2\."):
        infer_layout(paths, "source")


arbitrary_paths = st.lists(st.sampled_from(["train", "Train", "test", "val", "images", "unknown", *"abc"]), max_size=4)


@given(st.lists(arbitrary_paths.map("/".join), max_size=8, unique=True), st.data())
def test_any_tree_gives_order_independent_assignments_or_user_error(paths, data):
    def try_infer_layout(paths):
        try:
            return infer_layout(paths, "source")
        except CilbenchError as error:
            return str(error)

    result = try_infer_layout(paths)
    assert try_infer_layout(data.draw(st.permutations(paths))) == result
    if isinstance(result, dict):
        assert set() < result.keys() <= set(paths)
        assert [path for path, (label, _) in result.items() if label not in path.split("/")] == []
