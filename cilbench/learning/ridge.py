"""Incremental ridge regression, whose solution does not depend on how the data is split into stages.

X holds the features, H their projections and Y the targets. Shapes: N examples, D channels of X, M channels of H,
C classes.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cilbench.runtime.device import pin_fp32_precision, to_float64
from cilbench.runtime.onednn import matmul_transposed

BLOCK_SIZE = 1024
CHUNK_ROWS = 4096  # Rows of H in memory at a time. With M = 10,000, a row takes 40 kB.

ProjectionFunction = Callable[[Tensor], Tensor]
"""Maps rows of X to the corresponding rows of H."""


def iter_projected_chunks(project: ProjectionFunction, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Return an iterator over `(project(x), y)` in chunks of `CHUNK_ROWS` rows."""
    return zip(map(project, x.split(CHUNK_ROWS)), y.split(CHUNK_ROWS), strict=True)


@pin_fp32_precision()
def accumulate_gram(gram: Tensor, rows: Tensor) -> None:
    """Add rows · rowsᵀ to the lower triangle of `gram`, in place. A Cholesky decomposition reads only that triangle."""
    rows = rows.contiguous()
    for start in range(0, len(rows), BLOCK_SIZE):
        end = start + BLOCK_SIZE
        gram[start:end, :end] += matmul_transposed(rows[start:end], rows[:end])


def solve_ridge_path(gram: Tensor, rhs: Tensor, penalties: Sequence[float]) -> Tensor:
    """Return (gram + λI)⁻¹ rhs for each penalty λ, concatenated along the columns.

    The solves use fp64, so that the validation errors of adjacent small penalties differ by more than rounding.

    Args:
        gram: A symmetric matrix, of which the lower triangle is read and the diagonal is overwritten. The caller
            converts it to fp64, because only the caller can free the fp32 matrix.
        rhs: The right-hand side.
        penalties: The values of λ. If the Cholesky decomposition fails for one, its columns are NaN.
    """
    rhs = to_float64(rhs)
    diagonal = gram.diagonal().clone()

    def solve_for_penalty(penalty: float) -> Tensor:
        gram.diagonal().copy_(diagonal + penalty)
        lower, error_code = torch.linalg.cholesky_ex(gram)
        return _solve_cholesky(lower, rhs).masked_fill(error_code > 0, torch.nan)

    return torch.cat([solve_for_penalty(penalty) for penalty in penalties], 1)


def _solve_cholesky(lower: Tensor, rhs: Tensor) -> Tensor:
    """Return (L Lᵀ)⁻¹ rhs, without the copy of L that `torch.cholesky_solve` makes."""
    intermediate = torch.linalg.solve_triangular(lower, rhs, upper=False)
    return torch.linalg.solve_triangular(lower.T, intermediate, upper=True)


@pin_fp32_precision()
def compute_validation_errors(
    project: ProjectionFunction, x: Tensor, y: Tensor, train_count: int, penalties: Sequence[float]
) -> Tensor:
    """Return the sum of squared validation errors for each penalty, or infinity where the solve fails.

    Since Hᵀ (H Hᵀ + λI)⁻¹ Y = (Hᵀ H + λI)⁻¹ Hᵀ Y, it solves with the smaller of H Hᵀ and Hᵀ H.

    Args:
        project: Maps X to H.
        x: Features [N, D].
        y: Targets [N, C].
        train_count: The number of leading rows to fit. The remaining rows are the validation set.
        penalties: The values of λ.
    """
    width = project(x[:1]).shape[1]
    if train_count <= width:
        h = project(x[:train_count])
        accumulate_gram(kernel := h.new_zeros(train_count, train_count), h)
        kernel = to_float64(kernel)
        dual_weights = solve_ridge_path(kernel, y[:train_count], penalties)
        del kernel
        weights = to_float64(h).T @ dual_weights
    else:
        regression = RidgeRegression(width).to(x.device)
        for h, targets in iter_projected_chunks(project, x[:train_count], y[:train_count]):
            regression.accumulate_statistics(h, targets)
        regression.gram = to_float64(regression.gram)
        weights = solve_ridge_path(regression.gram, regression.cross, penalties)
    errors = weights.new_zeros(len(penalties))
    for h, targets in iter_projected_chunks(project, x[train_count:], y[train_count:]):
        predictions = (to_float64(h) @ weights).unflatten(1, (len(penalties), -1))  # [N, len(penalties), C]
        errors += (predictions - to_float64(targets)[:, None]).square().sum((0, 2))
    return errors.nan_to_num(torch.inf)


class RidgeRegression(nn.Module):
    """The sufficient statistics and the weights of a ridge regression.

    Args:
        width: The input dimension M.
    """

    gram: Tensor  # G = Hᵀ H, [M, M]; only the lower triangle is valid
    cross: Tensor  # Q = Hᵀ Y, [M, C]
    weights: Tensor  # W, [M, C]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gram = nn.Buffer(torch.empty(0))
        self.cross, self.weights = nn.Buffer(torch.empty(width, 0)), nn.Buffer(torch.empty(width, 0))

    @pin_fp32_precision()
    def accumulate_statistics(self, h: Tensor, y: Tensor) -> None:
        """Add the inputs `h` [N, M] and targets `y` [N, C] to G and Q. C may grow between calls."""
        if not len(self.gram):
            self.gram = h.new_zeros(h.shape[1], h.shape[1])
        accumulate_gram(self.gram, h.T)
        self.cross = F.pad(self.cross, (0, y.shape[1] - self.cross.shape[1])) + h.T @ y

    @property
    def min_penalty(self) -> float:
        """The bound ε · trace(G) on the rounding error of G. A smaller penalty is dominated by that error."""
        return torch.finfo(self.gram.dtype).eps * self.gram.diagonal().sum().item()

    @pin_fp32_precision()
    def solve(self, penalty: float) -> None:
        """Solve (G + `penalty` · I) W = Q by a blocked Cholesky decomposition, whose FLOPs are nearly all matmuls."""
        lower = self.gram.clone()
        lower.diagonal().add_(penalty)
        for start in range(0, len(lower), BLOCK_SIZE):
            end = start + BLOCK_SIZE
            column = lower[start:, start:end]
            if start:
                column -= matmul_transposed(lower[start:, :start], lower[start:end, :start])
            column[:BLOCK_SIZE] = torch.linalg.cholesky(column[:BLOCK_SIZE])
            column[BLOCK_SIZE:] = torch.linalg.solve_triangular(
                column[:BLOCK_SIZE].T, column[BLOCK_SIZE:], upper=True, left=False
            )
        self.weights = _solve_cholesky(lower, self.cross).contiguous()
