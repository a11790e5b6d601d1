"""Stage checkpoints: the state of a run after its last saved stage.

The state dict is stored in parts, each named by its content hash, so a part that no longer changes (an earlier
stream, a stage's stored features) is written once. `progress.json` lists the current parts, and replacing it
atomically commits the checkpoint.
"""

import re
import shutil
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from cilbench.filesystem import get_cache_directory, write_atomic
from cilbench.progress import log_message
from cilbench.results.schema import Environment, Result, StageRecord
from cilbench.runtime.serialization import CorruptFileError, hash_tensors, load_tensors, save_tensors


class CheckpointIndex(BaseModel):
    """The schema of `progress.json`."""

    environments: list[Environment]
    forced_by: str = ""  # the `OverwritePolicy.force_token` that started the checkpoint
    stages: list[StageRecord] = []
    parts: list[str] = []  # file names
    peak_memory_bytes: int | None = None


class Checkpoint:
    """The checkpoint directory of the run `run_id`."""

    def __init__(self, run_id: str) -> None:
        self.directory = get_cache_directory() / "checkpoints" / run_id
        self._index_path = self.directory / "progress.json"

    def get_stage_directory(self, stage_index: int) -> Path:
        """Return the directory for the epoch checkpoints of the zero-based stage `stage_index`."""
        return self.directory / f"stage-{stage_index + 1}"

    def load_index(self) -> CheckpointIndex | None:
        """Return the index, or None if it is missing or invalid."""
        try:
            return CheckpointIndex.model_validate_json(self._index_path.read_bytes())
        except FileNotFoundError, ValidationError:
            return None

    def load_state(self, index: CheckpointIndex) -> dict[str, Tensor] | None:
        """Return the state dict whose parts `index` lists, or None if a part is corrupt."""
        try:
            parts = [load_tensors(self.directory / file_name)[0] for file_name in index.parts]
        except CorruptFileError as error:
            log_message(f"{error} The checkpoint cannot be loaded.")
            return None
        return {name: tensor for part in parts for name, tensor in part.items()}

    def load_final_state(self, result: Result) -> dict[str, Tensor] | None:
        """Return the state dict that produced `result`, or None if it was deleted or overwritten."""
        index = self.load_index()
        if index and [stage.correct for stage in index.stages] == [stage.correct for stage in result.stages]:
            return self.load_state(index)
        return None

    def reset(self, environment: Environment, force_token: str) -> CheckpointIndex:
        """Delete the checkpoint, then write and return an index with no stages.

        Args:
            environment: The environment that the run starts in.
            force_token: Stored as `forced_by`.
        """
        self._index_path.unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)
        index = CheckpointIndex(environments=[environment], forced_by=force_token)
        write_atomic(self._index_path, index.model_dump_json())
        return index

    def save(self, index: CheckpointIndex, method: nn.Module) -> None:
        """Commit a checkpoint, then delete unreferenced parts and the epoch checkpoints of completed stages.

        Args:
            index: The completed stages. Its `parts` is updated in place.
            method: The module whose state dict is saved.
        """
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in method.state_dict().items():
            parts[re.split(r"\.(?!\d)", name)[0]][name] = tensor  # "streams.3.gate.weight" is in part "streams.3"
        parts_by_file_name = {f"{hash_tensors(part)}.safetensors": part for part in parts.values()}
        for file_name, part in parts_by_file_name.items():
            if not (file_name in index.parts and (self.directory / file_name).exists()):
                save_tensors(self.directory / file_name, part)
        index.parts = list(parts_by_file_name)
        write_atomic(self._index_path, index.model_dump_json())
        for path in [*self.directory.glob("*.safetensors"), *self.directory.glob(".*.partial")]:
            if path.name not in parts_by_file_name:
                path.unlink(missing_ok=True)
        for stage_index in range(len(index.stages)):
            shutil.rmtree(self.get_stage_directory(stage_index), ignore_errors=True)
