import platform
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from cilbench import CilbenchError
from cilbench.parallel import prefetch_map
from cilbench.runtime.device import Runtime, preserve_rng_state
from cilbench.runtime.memory import retry_on_out_of_memory, trim_heap


def get_resident_megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Requires glibc's malloc")
def test_freed_tensors_stay_resident_until_trim_heap():
    Runtime.from_options("cpu")
    trim_heap()
    baseline_megabytes = get_resident_megabytes()
    tensors = [torch.ones(10 << 20, dtype=torch.uint8) for _ in range(20)]
    del tensors
    assert get_resident_megabytes() - baseline_megabytes > 150
    trim_heap()
    assert get_resident_megabytes() - baseline_megabytes < 50


@pytest.mark.parametrize(("capabilities", "expected"), [({"avx512_bf16": True}, "bf16"), ({}, "fp32")])
def test_cpu_defaults_to_bf16_only_with_native_instructions(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert Runtime.from_options("cpu").precision == expected


def test_unavailable_cuda_device_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(CilbenchError, match=r"cuda:2 is not available \(CUDA GPUs: 2\)"):
        Runtime.from_options("cuda:2")


@pytest.mark.gpu
def test_cuda_peak_memory_excludes_allocations_before_reset():
    runtime = Runtime.from_options("cuda")
    torch.empty(64 << 20, dtype=torch.uint8, device=runtime.device)
    runtime.reset_peak_memory()
    baseline_bytes = runtime.get_peak_memory()
    torch.empty(16 << 20, dtype=torch.uint8, device=runtime.device)
    assert runtime.get_peak_memory() - baseline_bytes == pytest.approx(16 << 20, abs=2 << 20)


def test_preserve_rng_state_restores_the_cpu_generator():
    expected_state = torch.get_rng_state()
    with preserve_rng_state():
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_retry_repeats_the_operation_after_out_of_memory_errors():
    operation = Mock(side_effect=[torch.OutOfMemoryError(), MemoryError(), 42])
    reduce_batch_size = Mock(return_value=True)
    assert retry_on_out_of_memory(operation, reduce_batch_size) == 42
    assert reduce_batch_size.call_count == 2


@pytest.mark.parametrize(("error", "expected_reductions"), [(MemoryError(), 1), (RuntimeError("shape mismatch"), 0)])
def test_retry_reraises_at_minimum_batch_size_and_for_other_errors(error, expected_reductions):
    reduce_batch_size = Mock(return_value=False)
    with pytest.raises(type(error)):
        retry_on_out_of_memory(Mock(side_effect=error), reduce_batch_size)
    assert reduce_batch_size.call_count == expected_reductions


def test_prefetch_map_preserves_order_and_bounds_read_ahead():
    items = iter(range(10))
    results = prefetch_map(lambda item: -item, items, 2)
    assert next(results) == 0
    assert list(items) == [3, 4, 5, 6, 7, 8, 9]
    assert list(results) == [-1, -2]
