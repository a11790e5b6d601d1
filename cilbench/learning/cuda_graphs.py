"""CUDA graph capture of a training step, whose thousands of small kernels are otherwise bound by launch overhead."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    loss: Tensor
    gradients: list[Tensor | None]


class CudaGraphRunner:
    """Captures one forward and backward pass per batch shape, and replays it.

    A replay consumes the same random numbers as eager execution, and gives bit-identical results.

    Args:
        parameters: The parameters whose gradients the pass computes.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self._captured_graphs: dict[tuple[torch.Size, ...], _CapturedGraph | None] = {}

    def run_step(self, forward_backward: Callable[..., Tensor], *batch: Tensor) -> Tensor:
        """Return `forward_backward(*batch)`: run eagerly on the first call with these shapes, and replayed afterwards.

        Args:
            forward_backward: Overwrites the parameters' gradients and returns the loss.
            *batch: CUDA tensors.
        """
        shapes, stream = tuple(tensor.shape for tensor in batch), _get_capture_stream(batch[0].device)
        if shapes not in self._captured_graphs:
            # Warm up, because the lazy loading of weights and kernels cannot be captured.
            self._captured_graphs[shapes] = None
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                loss = forward_backward(*batch)
            torch.cuda.synchronize()
            return loss
        if (captured := self._captured_graphs[shapes]) is None:
            graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
            with torch.cuda.graph(graph, stream=stream):
                loss = forward_backward(*static_inputs)
            gradients = [parameter.grad for parameter in self._parameters]
            captured = self._captured_graphs[shapes] = _CapturedGraph(graph, static_inputs, loss, gradients)
        for static_input, tensor in zip(captured.static_inputs, batch, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        for parameter, gradient in zip(self._parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.loss.clone()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the shared capture stream of `device`: the default stream cannot be captured.

    It is cached, because every new stream allocates a cuBLAS workspace.
    """
    return torch.cuda.Stream(device)
