"""The optimizer step: mixed precision, gradient accumulation and epoch checkpoints."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cilbench.learning.cuda_graphs import CudaGraphRunner
from cilbench.learning.settings import Schedule
from cilbench.progress import log_message
from cilbench.runtime.device import Runtime
from cilbench.runtime.memory import retry_on_out_of_memory
from cilbench.runtime.serialization import CorruptFileError, load_tensors, save_tensors

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps inputs [B, ...] and labels [B] to their mean loss."""

EncodeFunction = Callable[[Tensor], Tensor]
"""Maps pixels [B, 3, S, S] to one row per image. A row must not depend on the other images."""

OptimizerName = Literal["sgd", "adam"]


class Trainer:
    """Owns the optimizer and the gradient scaler of one `train` call.

    Args:
        model: Its parameters that require gradients are optimized.
        loss: The loss function.
        schedule: Provides the initial learning rate and the weight decay.
        runtime: The device and precision.
        optimizer: "sgd" or "adam".
        micro_batch_size: Examples per forward pass, or None for the whole batch. Out-of-memory errors halve it.
        encode: If set, it receives the micro-batches, and `loss` receives its concatenated outputs.
        recordable: Whether the step may be captured in a CUDA graph.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        schedule: Schedule,
        runtime: Runtime,
        optimizer: OptimizerName,
        micro_batch_size: int | None,
        encode: EncodeFunction | None = None,
        recordable: bool = False,
    ) -> None:
        self.model, self.loss, self.encode = model, loss, encode
        self.runtime, self.micro_batch_size = runtime, micro_batch_size
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        device_type = runtime.device.type
        self.optimizer = _build_optimizer(optimizer, self.parameters, schedule, fused=device_type in ("cpu", "cuda"))
        self.graph_runner = CudaGraphRunner(self.parameters) if recordable and device_type == "cuda" else None
        # With the default init_scale, fp16 gradients overflow and the first steps of every stage are skipped.
        self.scaler = torch.GradScaler(device_type, init_scale=512, enabled=runtime.precision == "fp16")

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set `learning_rate` for all parameter groups."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Run one optimizer step, and return the loss as a tensor, without synchronizing with the device.

        Args:
            inputs: Pixels or features [B, ...] on the device.
            labels: [B], on the device.
        """
        loss = retry_on_out_of_memory(
            lambda: self._compute_gradients(inputs, labels), lambda: self._reduce_micro_batch_size(len(labels))
        )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def save_checkpoint(self, path: Path, completed_epochs: int, elapsed_seconds: float) -> None:
        """Save the state of the model, the optimizer and the gradient scaler.

        Args:
            path: The output file.
            completed_epochs: The number of epochs trained so far.
            elapsed_seconds: The training time so far, including that of resumed runs.
        """
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, parameter_state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in parameter_state.items()}
        save_tensors(path, tensors, progress=json.dumps([completed_epochs, elapsed_seconds, self.scaler.state_dict()]))

    def load_checkpoint(self, path: Path) -> tuple[int, float]:
        """Restore the checkpoint at `path`, and return its epochs and seconds: 0 if it is missing or corrupt."""
        if not path.exists():
            return 0, 0
        try:
            tensors, metadata = load_tensors(path)
        except CorruptFileError as error:
            log_message(f"{error} Training restarts from the first epoch of this stage.")
            return 0, 0
        tensors_by_prefix: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            prefix, name = key.split("/", 1)
            tensors_by_prefix.setdefault(prefix, {})[name] = tensor
        self.model.load_state_dict(tensors_by_prefix.pop("model"))
        optimizer_state = {int(index): parameter_state for index, parameter_state in tensors_by_prefix.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        completed_epochs, elapsed_seconds, scaler_state = json.loads(metadata["progress"])
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
        return completed_epochs, elapsed_seconds

    def _compute_gradients(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self.graph_runner:
            return self.graph_runner.run_step(self._accumulate_gradients, inputs, labels)
        return self._accumulate_gradients(inputs, labels)

    def _accumulate_gradients(self, inputs: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        split_size = self.micro_batch_size or len(labels)
        if self.encode:
            # Activation checkpointing keeps the activations of only one micro-batch in memory at a time.
            encode = partial(checkpoint, self.encode, use_reentrant=False) if self.micro_batch_size else self.encode
            with self.runtime.autocast():
                inputs = torch.cat([encode(micro_batch) for micro_batch in inputs.split(split_size)])
            split_size = len(labels)
        losses = []
        for micro_batch, micro_labels in zip(inputs.split(split_size), labels.split(split_size), strict=True):
            with self.runtime.autocast():
                loss = self.loss(micro_batch, micro_labels) * (len(micro_labels) / len(labels))
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _reduce_micro_batch_size(self, batch_size: int) -> bool:
        """Halve the micro-batch size. Return False if it is 1, or if the loss needs the whole batch of inputs."""
        current_size = self.micro_batch_size or (batch_size if self.encode else 1)
        if current_size == 1:
            return False
        self.micro_batch_size = current_size // 2
        self.graph_runner = None  # A captured graph keeps its memory pool allocated.
        return True


def _build_optimizer(
    name: OptimizerName, parameters: list[nn.Parameter], schedule: Schedule, fused: bool
) -> torch.optim.Optimizer:
    # Fused optimizers skip an overflowed fp16 step on the device; the others synchronize with the host.
    if name == "adam":
        return torch.optim.Adam(parameters, schedule.lr, weight_decay=schedule.weight_decay, fused=fused)
    sgd = torch.optim.SGD(parameters, schedule.lr, momentum=0.9, weight_decay=schedule.weight_decay, fused=fused)
    for parameter in parameters:  # Fused SGD leaves the momentum buffers uninitialized if it skips its first step.
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
