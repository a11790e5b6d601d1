"""Frozen linear layers with prepacked oneDNN weights. No other module calls `torch.ops.mkldnn`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.runtime.device import Runtime

ROW_COUNT_HINT = 8 * 197  # A micro-batch of ViT-B/16 tokens. It only guides the packed layout; any row count works.


def freeze_model(model: nn.Module, runtime: Runtime) -> None:
    """Irreversibly prepare a model for use with constant weights.

    Args:
        model: Modified in place. Its linear layers are cast to `runtime.dtype`, and prepacked where oneDNN is faster.
        runtime: The target device and precision.
    """
    model.eval().requires_grad_(False).to(runtime.device)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                layer.to(runtime.dtype)
                if _should_use_onednn(runtime):
                    setattr(parent, name, PackedLinear(layer))


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return a bᵀ for large fp32 matrices `a` [N, K] and `b` [M, K], using the faster backend. Not differentiable."""
    return _run_linear(a, b.contiguous(), None) if _should_use_onednn(Runtime(a.device, "fp32")) else a @ b.T


def _should_use_onednn(runtime: Runtime) -> bool:
    capabilities = torch.cpu.get_capabilities()
    if not (runtime.is_cpu and torch.backends.mkldnn.is_available() and capabilities.get("avx512_f")):
        return False
    if runtime.precision == "fp32":
        # MKL, the default backend, reaches half the AVX-512 throughput of an AMD CPU. With AVX2 only, it is 20% faster.
        return "AMD" in capabilities["cpu_name"]
    return runtime.precision == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedLinear(nn.Module):
    """A frozen linear layer in oneDNN's blocked layout, using the operators that `torch.compile` emits.

    `F.linear` reorders the weight on every call, and uses MKL in fp32. Calling the operators directly avoids the
    C++ compiler and the minute of compilation that `torch.compile` needs.

    Args:
        layer: The layer whose weight is packed and whose bias is shared.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = _pack_weight(layer.weight)
        self.bias = layer.bias

    @cached_property
    def transposed_weight(self) -> Tensor:
        """Packed on the first backward pass."""
        return _pack_weight(self.weight.to_dense().T.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return _PackedLinearFunction.apply(x.to(self.weight.dtype), self)

    def forward_gelu(self, x: Tensor) -> Tensor:
        """Return GELU(layer(x)) from one fused kernel. Not differentiable."""
        return _run_linear(x.to(self.weight.dtype), self.weight, self.bias, "gelu")


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return _run_linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return _run_linear(grad_outputs[0], ctx.layer.transposed_weight, None), None


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), ROW_COUNT_HINT)


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, activation, [], "none")
