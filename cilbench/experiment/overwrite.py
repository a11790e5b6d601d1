"""The semantics of `--force`: which stored results and checkpoints a run may reuse."""

from dataclasses import dataclass
from typing import Self
from uuid import uuid4

from cilbench.experiment.checkpoint import Checkpoint, CheckpointIndex
from cilbench.results.schema import Result


@dataclass(frozen=True)
class OverwritePolicy:
    """The default policy reuses every result and checkpoint.

    Attributes:
        force_token: Identifies one `--force` invocation, and is stored in the checkpoints that it starts. If it is
            set, only checkpoints with the same token are resumed, so a requeued Slurm job keeps its own progress.
    """

    force_token: str = ""

    @classmethod
    def from_force(cls, force: bool) -> Self:
        """Return the policy for one invocation with the option `force`."""
        return cls(uuid4().hex if force else "")

    def can_reuse_result(self, result: Result) -> bool:
        """Return whether `result` is final. It is not while a forced rerun that will replace it is incomplete."""
        if self.force_token:
            return False
        index = Checkpoint(result.id).load_index()
        return not (index and index.forced_by and len(index.stages) < len(result.stages))

    def can_resume_checkpoint(self, index: CheckpointIndex) -> bool:
        """Return whether a run may continue from the checkpoint that `index` describes."""
        return self.force_token in ("", index.forced_by)


REUSE_ALL = OverwritePolicy()
