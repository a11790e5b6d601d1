"""Measure the throughput of feature extraction, training steps and heads, and print Markdown table rows.

    python perf/kernels.py [SECTION...] [--device cuda] [--precision fp32] [--backbone small] [--method lwf]

The sections are `features`, `pipeline`, `steps`, `drl`, `heads` and `memory`. All except `memory` run by default.
"""

import argparse
import time
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from cilbench.backbone.attachments import ParallelAdapter
from cilbench.backbone.vit import Backbone
from cilbench.backbone.weights import load_vit, resolve_backbone
from cilbench.data.transforms import Preprocess
from cilbench.experiment.learner import Learner
from cilbench.features.images import Images
from cilbench.features.pipeline import ImagePipeline
from cilbench.learning.stage import Stage
from cilbench.learning.trainer import Trainer
from cilbench.methods.drl.settings import DRLSettings
from cilbench.methods.drl.stream import Stream, compute_class_tokens
from cilbench.methods.registry import resolve_method
from cilbench.runtime.device import Runtime

DEFAULT_SECTIONS = ["features", "pipeline", "steps", "drl", "heads"]
DEFAULT_METHODS = ["aper-adapter", "drl", "l2p", "coda-prompt", "finetune"]
CLASSES_PER_STAGE = 5
FEATURES_PER_STAGE = 2500  # as in CIFAR-100 B0Inc5


class StopBenchmark(Exception):
    """Raised from a training step to leave the training loop."""


def make_image(width, height, image_format):
    """Return an encoded image of smooth gradients with noise, which has about a photograph's compression ratio."""
    rng = np.random.default_rng(0)
    gradients = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((width, height))
    pixels = np.asarray(gradients) + rng.normal(0, 4, (height, width, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := BytesIO(), image_format, quality=90)
    return buffer.getvalue()


def get_stage_classes(stage_index):
    return range(CLASSES_PER_STAGE * stage_index, CLASSES_PER_STAGE * (stage_index + 1))


def format_throughput(images_per_second, baseline=None):
    speedup = f", {images_per_second / baseline:.1f}× timm" if baseline else ""
    return f"{images_per_second:,.1f} images/s{speedup}"


class KernelBenchmarks:
    """Each `benchmark_*` method is one section, and yields (quantity, result) rows."""

    def __init__(self, runtime, model_card, method_names, work_directory):
        self.runtime, self.model_card, self.method_names = runtime, model_card, method_names
        self.work_directory = work_directory
        self.backbone = Backbone(model_card, runtime)
        image_size = model_card.native.size
        self.pipeline = ImagePipeline(Preprocess.from_paper_protocol(image_size), runtime, work_directory)
        self.batch_size, self.sample_count = (8, 3) if runtime.is_cpu else (48, 5)
        # Reading the clock synchronizes a GPU, so a sample there spans many batches.
        self.batches_per_sample = 1 if runtime.is_cpu else 50
        self.pixels = torch.rand(self.batch_size, 3, image_size, image_size, device=runtime.device)

    def get_synchronized_time(self):
        if not self.runtime.is_cpu:
            torch.accelerator.synchronize()
        return time.perf_counter()

    def time_call(self, operation):
        start_time = self.get_synchronized_time()
        operation()
        return self.get_synchronized_time() - start_time

    def measure_median_seconds(self, operation):
        """Return the median duration of `sample_count` calls, after one warm-up call."""
        operation()
        return median(self.time_call(operation) for _ in range(self.sample_count))

    def create_images(self, image_count, encoded_image=None):
        encoded_image = encoded_image or make_image(32, 32, "PNG")
        return Images([str(index) for index in range(image_count)], lambda _: encoded_image, self.pipeline)

    def create_learner(self, method_name, **overrides):
        method_class = resolve_method(method_name).method_class
        return Learner(method_class, method_class.resolve_settings("", overrides), self.backbone, 0)

    def create_checkpoint_directory(self):
        """Return an empty directory, so that no measurement resumes from the checkpoint of another."""
        return Path(mkdtemp(dir=self.work_directory))

    def measure_encoding_throughput(self, encoded_image):
        """Return images per second from encoded bytes to features, over one pass after one warm-up batch."""
        batch_size = self.runtime.inference_batch_size
        self.create_images(batch_size, encoded_image).map(self.backbone)
        images = self.create_images(batch_size * max(self.sample_count, self.batches_per_sample), encoded_image)
        return len(images) / self.time_call(lambda: images.map(self.backbone))

    def measure_step_throughput(self, method_name, stage_index=0, **overrides):
        """Return images per second in the method's training loop, including decoding and augmentation."""
        learner = self.create_learner(method_name, **{"batch_size": self.batch_size} | overrides)
        for index in range(stage_index):
            learner.grow(get_stage_classes(index))
        images_per_sample = learner.method.settings.batch_size * self.batches_per_sample
        images, classes = (
            self.create_images(images_per_sample * (self.sample_count + 1)),
            get_stage_classes(stage_index),
        )
        original_step, step_counter, timestamps = Trainer.step, count(1), []

        def timed_step(*args):
            loss = original_step(*args)
            if next(step_counter) % self.batches_per_sample == 0:
                timestamps.append(self.get_synchronized_time())
            if len(timestamps) > self.sample_count:  # the first timestamp ends the warm-up
                raise StopBenchmark
            return loss

        with patch.object(Trainer, "step", timed_step), suppress(StopBenchmark):
            learner.train_stage(classes, images, np.resize(classes, len(images)), self.create_checkpoint_directory())
        return images_per_sample / median(np.diff(timestamps))

    def measure_timm_step_throughput(self, adapter=None):
        """Return images per second of a plain fp32 SGD loop that trains `adapter`, or all weights if it is None."""
        device = self.runtime.device
        vit = load_vit(self.model_card).to(device).requires_grad_(adapter is None)
        optimizer = torch.optim.SGD((adapter or vit).to(device).parameters(), 0.01, momentum=0.9)
        for block, branch in zip(vit.blocks, adapter.blocks if adapter else (), strict=False):
            block.mlp.register_forward_hook(lambda _, inputs, output, branch=branch: output + 0.1 * branch(inputs[0]))

        def run_step():
            optimizer.zero_grad()
            F.cross_entropy(vit(self.pixels), torch.arange(self.batch_size, device=device)).backward()
            optimizer.step()

        return self.batch_size / self.measure_median_seconds(run_step)

    def measure_head_seconds(self, method_name, stage_count, **overrides):
        """Return the duration of `fit_head` in the last stage. Only NC-PTM supports `stage_count` > 1."""
        learner = self.create_learner(method_name, adapter=False, **overrides)
        method = learner.method
        features = torch.randn(FEATURES_PER_STAGE, self.model_card.width, device=self.runtime.device)
        for index in range(stage_count):
            learner.grow(classes := get_stage_classes(index))
            labels, directory = np.resize(classes, len(features)), self.create_checkpoint_directory()
            stage = Stage(index, classes, None, labels, self.runtime, 0, directory, method.recordable)
            if index < stage_count - 1:
                method.build_replay_sampler(stage, features)  # stores the class statistics without training
        return self.time_call(lambda: method.fit_head(stage, features))

    def benchmark_features(self):
        matmul_flops = self.runtime.measure_matmul_flops(1)
        yield "Matmul throughput", f"{matmul_flops / 1e9:,.0f} GFLOP/s"
        vit = load_vit(self.model_card).to(self.runtime.device).eval()
        with torch.no_grad():
            baseline = self.batch_size / self.measure_median_seconds(lambda: vit(self.pixels))
        yield "Features, timm in fp32", format_throughput(baseline)
        pixels = self.pixels[torch.arange(self.runtime.inference_batch_size) % self.batch_size]
        throughput = len(pixels) / self.measure_median_seconds(
            lambda: self.pipeline.run_inference(self.backbone, [pixels])
        )
        utilization = throughput * self.model_card.flops / matmul_flops
        yield "Features, from tensors", f"{format_throughput(throughput, baseline)}, {utilization:.0%} of matmul"

    def benchmark_pipeline(self):
        for name, arguments in {"32 × 32 PNGs": (32, 32, "PNG"), "2000 × 1500 PNGs": (2000, 1500, "PNG")}.items():
            yield f"Features, from {name}", format_throughput(self.measure_encoding_throughput(make_image(*arguments)))

    def benchmark_steps(self):
        adapter_baseline = self.measure_timm_step_throughput(ParallelAdapter(self.model_card, 64))
        yield "Training, timm in fp32 with an adapter", format_throughput(adapter_baseline)
        full_baseline = self.measure_timm_step_throughput()
        yield "Training, timm in fp32 with all weights", format_throughput(full_baseline)
        for name in self.method_names:
            throughput = self.measure_step_throughput(name, stage_index=int(name == "lwf"))  # stage 0 has no teacher
            baseline = full_baseline if name in ("aper-finetune", "finetune", "lwf", "sdc") else adapter_baseline
            yield f"Training, `{name}`", format_throughput(throughput, baseline)

    def benchmark_drl(self):
        settings = DRLSettings()
        streams = [Stream(self.model_card, settings).to(self.runtime.device) for _ in range(10)]
        run_drl = partial(compute_class_tokens, self.backbone, streams, self.pixels, settings)
        run_vit = partial(self.backbone, self.pixels)
        with torch.no_grad(), self.runtime.autocast():
            # Alternating the calls cancels drift in the machine's speed. The first ratio is the warm-up.
            _, *ratios = [self.time_call(run_drl) / self.time_call(run_vit) for _ in range(self.sample_count + 1)]
        yield "Inference, each DRL stream", f"{(median(ratios) - 1) / len(streams):.1%} of a ViT pass"

    def benchmark_heads(self):
        self.measure_head_seconds("ncptm-cm", 1, epochs=1)  # warm-up
        with patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
            seconds = self.measure_head_seconds("ncptm-cm", 20, epochs=5)
        yield "`ncptm-cm` head, 100 classes, with sampling", f"{1000 * seconds / step.call_count:.2f} ms per step"
        yield f"`ranpac` head, {FEATURES_PER_STAGE:,} images", f"{self.measure_head_seconds('ranpac', 1):.2f} s"

    def benchmark_memory(self):
        self.runtime.reset_peak_memory()
        self.measure_step_throughput("drl", stage_index=39, batch_size=48)
        yield "Peak memory, `drl` in stage 40, batch size 48", f"{self.runtime.get_peak_memory() / 1e9:.1f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=[*DEFAULT_SECTIONS, "memory"], metavar="SECTION")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--backbone", default="in21k")
    parser.add_argument("--method", action="append", help="a method for the `steps` section; repeatable")
    options = parser.parse_args()
    runtime, model_card = Runtime.from_options(options.device, options.precision), resolve_backbone(options.backbone)
    print(f"{model_card.name} on {runtime.describe_hardware()}, {runtime.precision}, torch {torch.__version__}\n")
    print("| Quantity | Result |\n|---|---|")
    with TemporaryDirectory() as work_directory:
        benchmarks = KernelBenchmarks(runtime, model_card, options.method or DEFAULT_METHODS, Path(work_directory))
        for section in options.sections or DEFAULT_SECTIONS:
            for quantity, result in getattr(benchmarks, f"benchmark_{section}")():
                print(f"| {quantity} | {result} |", flush=True)


if __name__ == "__main__":
    main()
