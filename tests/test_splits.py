"""The class order, split parsing, and the division of classes into stages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench import CilbenchError
from cilbench.data.splits import Split, generate_class_order

counts = st.integers(1, 10**9 - 1)
small_counts = st.integers(1, 300)


def test_class_order_matches_published_order():
    assert generate_class_order(100, 1993, shuffle=True)[:5] == [68, 56, 78, 8, 23]
    assert generate_class_order(3, 1993, shuffle=False) == [0, 1, 2]


@pytest.mark.parametrize("text", ["B0Inc20", "b0inc20", "B0 Inc20", "B0-Inc20", "B20Inc20"])
def test_equivalent_splits_have_one_canonical_form(text):
    assert str(Split.parse(text)) == "B0Inc20"


@pytest.mark.parametrize(
    "text", ["B0Inc0", "20", "B-1Inc", "", "B0Inc5x", "B0Inc2.5", f"B0Inc{'9' * 5000}"], ids=lambda text: text[:12]
)
def test_invalid_split_is_rejected(text):
    with pytest.raises(CilbenchError, match=f"Invalid split '{text}'"):
        Split.parse(text)


def test_last_stage_may_be_smaller():
    assert Split.parse("B50Inc20").get_class_ranges(100) == [range(50), range(50, 70), range(70, 90), range(90, 100)]


@given(counts, counts)
def test_parse_inverts_str(initial_count, increment):
    split = Split(initial_count, increment)
    assert Split.parse(str(split)) == split


@given(
    initial_count=st.just(0) | counts,
    increment=counts,
    prefix=st.sampled_from(["B", "b", "B-", " b"]),
    separator=st.text(" \t_,-", max_size=3),
    keyword=st.sampled_from(["Inc", "inc", "INC", "Inc-"]),
    suffix=st.text(" \n", max_size=2),
)
def test_parse_ignores_case_and_separators(initial_count, increment, prefix, separator, keyword, suffix):
    text = f"{prefix}{initial_count}{separator}{keyword}{increment}{suffix}"
    assert Split.parse(text) == Split(initial_count or increment, increment)


@given(st.text() | st.builds("B{}Inc{}".format, *[st.text("0012-. ²٣", max_size=3)] * 2))
def test_any_text_gives_positive_counts_or_user_error(text):
    try:
        split = Split.parse(text)
    except CilbenchError as error:
        assert str(error).startswith(f"Invalid split '{text}'.")
    else:
        assert min(split.initial_count, split.increment) >= 1


@given(small_counts, small_counts, st.integers(0, 300))
def test_class_ranges_partition_all_classes(initial_count, increment, remaining_count):
    split, class_count = Split(initial_count, increment), initial_count + remaining_count
    assert (split.is_valid_for(class_count), split.is_valid_for(initial_count - 1)) == (True, False)
    class_ranges = split.get_class_ranges(class_count)
    assert [index for class_range in class_ranges for index in class_range] == list(range(class_count))
    full_stage_count, remainder = divmod(remaining_count, increment)
    expected_sizes = [initial_count] + [increment] * full_stage_count + ([remainder] if remainder else [])
    assert [len(class_range) for class_range in class_ranges] == expected_sizes


@given(st.integers(2, 30_000))
def test_default_split_uses_smallest_increment_with_at_most_ten_stages(class_count):
    split = Split.from_class_count(class_count)
    assert 2 <= split.initial_count == split.increment <= class_count
    assert len(split.get_class_ranges(class_count)) <= 10
    assert split.increment == 2 or (split.increment - 1) * 10 < class_count
