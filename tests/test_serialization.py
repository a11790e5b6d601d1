"""Property tests of tensor files."""

import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cilbench.runtime.serialization import CorruptFileError, hash_tensors, load_tensors, read_metadata, save_tensors

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
NAMES = st.text(st.sampled_from('ab0._/ "\\\né字'), max_size=6)


@st.composite
def generate_state_dict(draw):
    """Arbitrary bit patterns, in scalar, empty, non-contiguous and storage-sharing tensors."""
    state_dict = {}
    for name in draw(st.lists(NAMES, max_size=3, unique=True)):
        dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 3), max_size=3))
        byte_count = math.prod(shape) * dtype.itemsize
        content = torch.tensor(list(draw(st.binary(min_size=byte_count, max_size=byte_count))), dtype=torch.uint8)
        tensor = (content % 2 if dtype == torch.bool else content).view(dtype).view(shape)
        state_dict[name] = tensor
        if draw(st.booleans()):
            state_dict[f"{name} view"] = tensor.transpose(0, -1)[..., ::2] if shape else tensor
    return state_dict


METADATA = st.dictionaries(NAMES, NAMES, max_size=2)


def describe_tensors(state_dict):
    """Compare by bytes, because NaN is unequal to itself and -0.0 equals 0.0."""
    return {
        name: (tensor.dtype, tensor.shape, bytes(tensor.clone(memory_format=torch.contiguous_format).untyped_storage()))
        for name, tensor in state_dict.items()
    }


@given(state_dict=generate_state_dict(), metadata=METADATA)
def test_round_trip_preserves_tensors_and_metadata(tmp_path, state_dict, metadata):
    save_tensors(path := tmp_path / "state.safetensors", state_dict, **metadata)
    loaded_tensors, loaded_metadata = load_tensors(path)
    assert describe_tensors(loaded_tensors) == describe_tensors(state_dict)
    assert loaded_metadata == metadata
    assert read_metadata(path).keys() == {*metadata, "checksum"}
    assert hash_tensors(loaded_tensors) == hash_tensors(dict(reversed(state_dict.items())))


@given(state_dict=generate_state_dict(), metadata=METADATA, data=st.data())
def test_bit_flip_never_loads_different_contents(tmp_path, state_dict, metadata, data):
    save_tensors(path := tmp_path / "state.safetensors", state_dict, **metadata)
    content = bytearray(path.read_bytes())
    content[-data.draw(st.integers(1, len(content)))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    with suppress(CorruptFileError):
        loaded_tensors, loaded_metadata = load_tensors(path)
        assert (describe_tensors(loaded_tensors), loaded_metadata) == (describe_tensors(state_dict), metadata)


@given(state_dict=generate_state_dict(), data=st.data())
def test_truncated_file_raises_corrupt_file_error(tmp_path, state_dict, data):
    save_tensors(path := tmp_path / "state.safetensors", state_dict)
    content = path.read_bytes()
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(CorruptFileError, match="corrupt"):
        load_tensors(path)
