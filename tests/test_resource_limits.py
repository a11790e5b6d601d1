"""Behavior under real memory and file descriptor limits: batches shrink, or the command fails without data loss."""

import errno
import re
import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path
lazy import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import cilbench
from cilbench.data.transforms import Preprocess
from cilbench.errors import format_error
from cilbench.features.cache import FeatureCache
from cilbench.features.pipeline import ImagePipeline
from cilbench.learning.settings import Schedule
from cilbench.learning.trainer import Trainer
from cilbench.methods.ranpac import RanPAC
from cilbench.runtime.device import Runtime
from cilbench.runtime.serialization import hash_tensors, load_tensors, read_metadata, save_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Requires Linux resource limits")

GB = 1 << 30


@contextmanager
def set_resource_limit(kind, soft_limit):
    previous_limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft_limit, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, previous_limits)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def memory_limited_runtime(request):
    """A runtime whose device has 2.5 GB of free memory."""
    runtime, free_bytes = Runtime.from_options(request.param, "fp32"), int(2.5 * GB)
    if runtime.is_cpu:
        used_bytes = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        with set_resource_limit(resource.RLIMIT_DATA, used_bytes + free_bytes):
            yield runtime
    else:
        torch.cuda.empty_cache()
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free_bytes) / total_bytes)
        yield runtime
        torch.cuda.set_per_process_memory_fraction(1.0)


def add_large_allocation(network, batch_sizes):
    """Wrap `network` to allocate 1 GB of untouched memory per row, and log each successful call in `batch_sizes`."""

    def allocate_and_call(x, *args):
        torch.empty(len(x), GB, dtype=torch.uint8, device=x.device)
        batch_sizes.append(len(x))
        return network(x, *args)

    return allocate_and_call


def test_inference_batch_size_is_halved_until_it_fits(memory_limited_runtime):
    pipeline = ImagePipeline(Preprocess.from_paper_protocol(224), memory_limited_runtime)
    inputs, batch_sizes = memory_limited_runtime.to_device(torch.randn(7, 3)), []
    assert torch.equal(pipeline.run_inference(add_large_allocation(torch.neg, batch_sizes), [inputs]), -inputs)
    assert batch_sizes == [2, 2, 2, 2]


def test_training_update_is_independent_of_micro_batch_size(memory_limited_runtime):
    runtime, batch_sizes, weights = memory_limited_runtime, [], []
    x, y = runtime.to_device(torch.randn(9, 3)), runtime.to_device(torch.randn(9, 1))
    for micro_batch_size, exceeds_memory in ((None, False), (4, False), (8, True)):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1).to(runtime.device)

        def mse_loss(x, y, model=model):
            return (model(x) - y).square().mean()

        loss = add_large_allocation(mse_loss, batch_sizes) if exceeds_memory else mse_loss
        Trainer(model, loss, Schedule(), runtime, "sgd", micro_batch_size).step(x, y)
        weights.append(model.weight)
    assert batch_sizes == [2, 2, 2, 2, 1]
    torch.testing.assert_close(weights[1:], weights[:1] * 2)


@pytest.mark.parametrize(
    ("error", "is_out_of_memory"),
    [
        (MemoryError(), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (OSError(errno.ENOENT, "No such file or directory", "out of memory.png"), False),
        (RuntimeError("could not create a primitive"), True),
        (RuntimeError("unable to mmap 343208600 bytes from file <a.safetensors>: Cannot allocate memory (12)"), True),
        (RuntimeError("could not create a primitive descriptor for the matmul primitive"), False),
    ],
)
def test_format_error_recognizes_out_of_memory_errors(error, is_out_of_memory):
    assert (format_error(error) == format_error(torch.OutOfMemoryError())) == is_out_of_memory
    assert "out of memory" in format_error(torch.OutOfMemoryError()).lower()


def test_emfile_is_reraised_and_cache_files_are_kept(tmp_path):
    save_tensors(path := tmp_path / "state.safetensors", {"a": torch.ones(2)})
    FeatureCache(tmp_path).write_shard(["a"], np.ones((1, 2), np.float32))
    cache = FeatureCache(tmp_path)
    assert cache.find_missing_keys(["a"]) == []
    for read_file in (lambda: load_tensors(path), lambda: read_metadata(path), lambda: cache.load_features(["a"])):
        with pytest.raises(OSError, match="Too many open files"), set_resource_limit(resource.RLIMIT_NOFILE, 0):
            read_file()
    assert FeatureCache(tmp_path).load_features(["a"]) == []


def test_memory_error_while_reading_keeps_shards_and_partition(tmp_path, image_directory, monkeypatch):
    def raise_memory_error(*args, **kwargs):
        raise pa.ArrowMemoryError("malloc of size 268435456 failed")

    FeatureCache(tmp_path).write_shard(["a"], np.ones((1, 2), np.float32))
    cilbench.prepare("unsplit", image_directory / "train", features=False)
    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "read", raise_memory_error)
        with pytest.raises(MemoryError):
            FeatureCache(tmp_path).load_features(["a"])
        with pytest.raises(MemoryError):  # Treating the index as corrupt would resample the test set.
            cilbench.prepare("unsplit", image_directory / "train", features=False)
    assert FeatureCache(tmp_path).load_features(["a"]) == []


def test_image_cache_is_freed_before_the_head_is_fitted(run_method, monkeypatch):
    array_references, live_array_counts = [], []
    downscale_for_augmentation, fit_head = Preprocess.downscale_for_augmentation, RanPAC.fit_head

    def track_array(self, image):
        array_references.append(weakref.ref(pixels := downscale_for_augmentation(self, image)))
        return pixels

    def count_live_arrays(self, stage, features):
        live_array_counts.append(sum(reference() is not None for reference in array_references))
        assert len(array_references) == len(stage.images)  # Each image was decoded once for all three epochs.
        fit_head(self, stage, features)

    monkeypatch.setattr(Preprocess, "downscale_for_augmentation", track_array)
    monkeypatch.setattr(RanPAC, "fit_head", count_live_arrays)
    run_method("ranpac", stages=1, settings={"epochs": 3, "projection": 64})
    assert live_array_counts == [0]


def test_cli_selects_the_system_allocator_for_arrow(image_directory, monkeypatch):
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)  # In-process CLI tests set it.
    script = (
        "import atexit; atexit.register(lambda: print(__import__('pyarrow').default_memory_pool().backend_name)); "
        "import cilbench.__main__"
    )
    arguments = ["prepare", "toy", "--from", image_directory, "--no-features"]
    stdout = subprocess.check_output([sys.executable, "-c", script, *arguments])
    assert stdout.splitlines()[-1] == b"system"


def test_save_tensors_copies_only_tensors_that_share_storage(tmp_path):
    shared, runtime = torch.arange(6.0), Runtime.from_options("cpu")
    large = torch.ones(GB // 4 + 1, dtype=torch.uint8)
    state_dict = {"large": large, "shared": shared, "alias": shared, "slice": shared[2:]}
    runtime.reset_peak_memory()
    baseline_bytes = runtime.get_peak_memory()
    save_tensors(path := tmp_path / "state.safetensors", state_dict)
    assert runtime.get_peak_memory() - baseline_bytes < 2.5 * large.nbytes
    assert hash_tensors(load_tensors(path)[0]) == hash_tensors(state_dict)
