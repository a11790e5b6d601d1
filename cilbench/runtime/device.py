"""Device selection, precision and per-device batch sizes."""

import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cilbench.errors import CilbenchError, make_unknown_name_error
from cilbench.runtime.memory import configure_malloc

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    """The device and precision of a run.

    Attributes:
        device: A CPU, CUDA or MPS device.
        precision: A key of `DTYPES`.
    """

    device: torch.device
    precision: str

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Validate the options and configure this process for the selected device.

        Args:
            device: A name that `resolve_device` accepts.
            precision: "bf16", "fp16", "fp32", or "auto" for the fastest that the device supports natively.
        """
        selected_device = resolve_device(device)
        if precision not in ("auto", *DTYPES):
            raise make_unknown_name_error("precision", precision, ["auto", *DTYPES])
        if selected_device.type == "cpu":
            configure_malloc()
        elif selected_device.index is not None:
            torch.cuda.set_device(selected_device)  # Otherwise pin_memory() creates a CUDA context on GPU 0.
        # Deterministic cuBLAS requires this variable, and PyTorch reads it before the first matmul.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        return cls(selected_device, _select_precision(selected_device) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def inference_batch_size(self) -> int:
        """Images per forward pass: small enough for a CPU's cache, or large enough to saturate a GPU."""
        return 16 if self.is_cpu else 128

    @property
    def micro_batch_size(self) -> int:
        """Images per backward pass. Larger training batches use gradient accumulation."""
        return 8 if self.is_cpu else 64

    @property
    def image_cache_bytes(self) -> int:
        """The host memory budget for a stage's decoded images. Decoding in every epoch would stall a GPU."""
        return (1 if self.is_cpu else 8) << 30

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `precision`. It is disabled for fp32."""
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type if enabled else "cpu", self.dtype if enabled else None, enabled)

    def pin_precision(self) -> AbstractContextManager[None]:
        """Return the `pin_fp32_precision` context for method code. Mixed-precision runs keep TF32 convolutions."""
        return pin_fp32_precision(cudnn_convolutions=self.precision == "fp32")

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy the host `tensor` to the device. On CUDA the copy is asynchronous, from pinned memory."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def describe_hardware(self) -> str:
        """Return the CUDA device's name, or the CPU's model name and the thread count."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        cpu_name = _read_proc_field("cpuinfo", r"model name\s*: (.*)") or platform.machine()
        return f"{cpu_name}, {torch.get_num_threads()} threads"

    def reset_peak_memory(self) -> None:
        """Reset `get_peak_memory`, so that it excludes previous runs in this process."""
        if self.is_cpu:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM; see proc(5).
        else:
            torch.accelerator.reset_peak_memory_stats(self.device)

    def get_peak_memory(self) -> int:
        """Return the peak bytes since the last reset: allocated on a GPU, resident on a CPU. 0 if unavailable."""
        if self.is_cpu:
            return 1024 * int(_read_proc_field("self/status", r"VmHWM:\s*(\d+)") or 0)
        return torch.accelerator.max_memory_allocated(self.device)

    def measure_matmul_flops(self, seconds: float = 0.2) -> float:
        """Return the FLOP/s of a large square matmul at this precision, averaged over `seconds`."""
        size = 1024 if self.is_cpu else 4096
        matrix = torch.full((size, size), 1 / size, device=self.device, dtype=self.dtype)
        (matrix @ matrix)[0, 0].item()  # Warm-up. item() synchronizes with the device.
        matmul_count, start_time = 0, time.perf_counter()
        while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
            (matrix @ matrix)[0, 0].item()
            matmul_count += 1
        return matmul_count * 2 * size**3 / elapsed_seconds


def preserve_rng_state() -> AbstractContextManager[object]:
    """Restore torch's CPU RNG state on exit. GPU generators are excluded, because reading them initializes CUDA."""
    return torch.random.fork_rng(devices=[])


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context that disables autocast on the device of `tensor`."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def disable_tf32(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context that disables TF32 convolutions if `tensor` is on CUDA and autocast is off.

    TF32 rounds the inputs of an fp32 convolution to 11 significant bits. Under autocast that is harmless, and faster.
    """
    if not tensor.is_cuda or torch.is_autocast_enabled("cuda"):
        return nullcontext()
    return pin_fp32_precision()


@contextmanager
def pin_fp32_precision(*, cudnn_convolutions: bool = True) -> Iterator[None]:
    """Run fp32 matmuls and convolutions in IEEE fp32, and restore torch's settings on exit. Also a decorator.

    The environment (as in NVIDIA's containers) or imported code can make torch round their inputs to TF32 or bf16.
    That changes cached features, and can make a Gram matrix indefinite. Autocast is not affected.

    Args:
        cudnn_convolutions: If False, cuDNN's setting is left unchanged. Its default is TF32.
    """
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
    if cudnn_convolutions:
        operators.append(backends.cudnn.conv)
    reduced_precisions = [(op, op.fp32_precision) for op in operators if op.fp32_precision not in ("ieee", "none")]
    for operator, _ in reduced_precisions:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operator, precision in reduced_precisions:
            operator.fp32_precision = precision


def to_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to fp64 for a matrix decomposition. MPS has no fp64, so its tensors move to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def resolve_device(name: str) -> torch.device:
    """Check that a device is available and return it, without initializing it.

    Args:
        name: "cpu", "mps", "cuda", "cuda:<index>", or "auto" for the first available of CUDA, MPS and the CPU.
    """
    if (name := name.lower()) == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise make_unknown_name_error("device", name, ["auto", "cpu", "mps", "cuda", "cuda:1"])
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (device_count := torch.cuda.device_count()):
        raise CilbenchError(f"--device {name} is not available (CUDA GPUs: {device_count}).\nUse --device auto.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CilbenchError("--device mps is not available (no Apple GPU found).\nUse --device auto.")
    return device


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp32"
    # Without AVX512_BF16, oneDNN emulates bf16, which is slower than fp32.
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def _read_proc_field(name: str, pattern: str) -> str | None:
    path = Path("/proc", name)
    match = re.search(pattern, path.read_text()) if path.exists() else None
    return match[1] if match else None
