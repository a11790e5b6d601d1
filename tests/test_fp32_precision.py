"""fp32 arithmetic stays in fp32 when the environment enables TF32. A CPU can check only torch's settings."""

import pytest
import torch
from helpers import get_fast_settings
from torch.utils._python_dispatch import TorchDispatchMode

from cilbench.learning.ridge import RidgeRegression
from cilbench.runtime.device import Runtime
from cilbench.testing.checks import create_harness

MATMUL, CONVOLUTION = torch.backends.cuda.matmul, torch.backends.cudnn.conv


class PrecisionRecorder(TorchDispatchMode):
    """Records the CUDA precision setting in effect at each matmul and convolution."""

    def __init__(self):
        super().__init__()
        self.precisions = {"matmul": set(), "convolution": set()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "_linear_pointwise"):
            self.precisions["matmul"].add(MATMUL.fp32_precision)
        elif name.startswith("convolution"):
            self.precisions["convolution"].add(CONVOLUTION.fp32_precision)
        return operator(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def enable_tf32():
    previous_precisions = MATMUL.fp32_precision, CONVOLUTION.fp32_precision
    MATMUL.fp32_precision = CONVOLUTION.fp32_precision = "tf32"
    yield
    MATMUL.fp32_precision, CONVOLUTION.fp32_precision = previous_precisions


@pytest.mark.parametrize(("method", "precision", "convolution"), [("ranpac", "bf16", "tf32"), ("lwf", "fp32", "ieee")])
def test_run_pins_precision_and_restores_it(method, precision, convolution):
    settings = {key: 1 if "epochs" in key else value for key, value in get_fast_settings(method).items()}
    with (
        create_harness(method, settings, Runtime.from_options("cpu", precision)) as harness,
        PrecisionRecorder() as mode,
    ):
        harness.train()
    assert mode.precisions == {"matmul": {"ieee"}, "convolution": {convolution}}
    assert (MATMUL.fp32_precision, CONVOLUTION.fp32_precision) == ("tf32", "tf32")


def test_ridge_regression_pins_precision_outside_a_run():
    regression = RidgeRegression(4)
    with PrecisionRecorder() as mode:
        regression.accumulate_statistics(torch.eye(4), torch.ones(4, 1))
        regression.solve(1)
    assert mode.precisions["matmul"] == {"ieee"}
    torch.testing.assert_close(regression.weights, torch.full((4, 1), 0.5))
