"""Measure the duration and peak memory of whole commands, each in a new process, and print Markdown table rows.

    python perf/commands.py reading                     `--help`, and `report` over 2,000 results
    python perf/commands.py cached SIZE [METHOD...]     `prepare`, then `run` on cached synthetic features
    python perf/commands.py cold SIZE SPLIT METHOD...   `run` for one epoch, with empty caches and a random ViT-B
    python perf/commands.py importing DIRECTORY...      `prepare` of real images, and of ten times as many

SIZE is `tiny`, `cifar`, `large` or `photos`. All commands use a temporary cache directory.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL import Image
lazy import numpy as np
lazy import timm
lazy from safetensors.torch import save_file

lazy from cilbench.backbone.vit import Backbone
lazy from cilbench.backbone.weights import resolve_backbone
lazy from cilbench.data.manifest import load_manifest
lazy from cilbench.data.store import ImageStore
lazy from cilbench.features.pipeline import ImagePipeline
lazy from cilbench.runtime.device import Runtime

DATASET_NAME = "synthetic"
SHARD_ROWS = 8192
FEATURE_METHODS = ["simplecil", "lda", "fecam", "joint", "ranpac", "ncptm-fm", "ncptm-cm"]


class DatasetSize(NamedTuple):
    class_count: int
    train_count: int
    test_count: int
    splits: list[str]
    image_size: int = 1
    input_size: int = 32  # of the ViT in `cold`; with 5 tokens, ViT-B needs 1/40 of its FLOPs


SIZES = {
    "tiny": DatasetSize(10, 200, 50, ["B0Inc5"]),
    "cifar": DatasetSize(100, 50_000, 10_000, ["B0Inc5"]),
    "large": DatasetSize(300, 90_000, 6000, ["B0Inc300", "B0Inc30", "B0Inc3"]),  # the size of OmniBenchmark
    "photos": DatasetSize(10, 400, 10, ["B0Inc10"], image_size=1000, input_size=224),  # 1.2 GB of decoded pixels
}


def time_command(*arguments, repeat_count=1):
    """Run `cilbench *arguments`, and return its median duration and its peak resident memory as text."""
    command, durations = [sys.executable, "-m", "cilbench", *map(str, arguments)], []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
        durations.append(time.perf_counter() - start_time)
        if wait_status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_status), command)
    return f"{median(durations):.2f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def print_row(quantity, result):
    print(f"| {quantity} | {result} |", flush=True)


def run_in_subprocess(function, *arguments):
    """Keep this process small, because a child's `ru_maxrss` starts at its parent's resident memory."""
    with ProcessPoolExecutor(1) as executor:
        executor.submit(function, *arguments).result()


def write_dataset_archive(path, size):
    """Write a zip archive of single-color PNGs, each with a unique color."""
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(size.train_count + size.test_count):
            Image.new("RGB", (size.image_size, size.image_size), index).save(buffer := BytesIO(), "PNG")
            subset = "train" if index < size.train_count else "test"
            archive.writestr(f"{subset}/{index % size.class_count}/{index}.png", buffer.getvalue())


def prepare_synthetic_dataset(work_directory, size):
    run_in_subprocess(write_dataset_archive, archive_path := work_directory / "images.zip", size)
    image_count = size.train_count + size.test_count
    print_row(
        f"`prepare --no-features`, {image_count:,} PNGs of {size.image_size} × {size.image_size}",
        time_command("prepare", DATASET_NAME, "--from", archive_path, "--no-features"),
    )


def fill_feature_cache(backbone_name):
    """Cache a feature for each synthetic image: its class's mean plus Gaussian noise."""
    store = ImageStore(load_manifest(DATASET_NAME))
    runtime, model_card, rng = Runtime.from_options(), resolve_backbone(backbone_name), np.random.default_rng(0)
    cache = ImagePipeline(model_card.native, runtime).get_cache(Backbone(model_card, runtime))
    class_means = 0.2 * rng.standard_normal((len(store.manifest.classes), model_card.width), np.float32)
    keys = store.get_keys()
    for start_index in range(0, len(keys), SHARD_ROWS):
        shard = slice(start_index, start_index + SHARD_ROWS)
        means = class_means[store.labels[shard]]
        cache.write_shard(keys[shard], means + rng.standard_normal(means.shape, np.float32))


def write_random_backbone(weights_path, input_size):
    config = {"architecture": "vit_base_patch16_224", "model_args": {"img_size": input_size}}
    weights_path.with_name("config.json").write_text(json.dumps(config))
    vit = timm.create_model(config["architecture"], num_classes=0, **config["model_args"])
    save_file(vit.state_dict(), weights_path)


def benchmark_reports(work_directory):
    print_row("`--help`", time_command("--help", repeat_count=3))
    reference_directory = Path(__file__).parents[1] / "results/reference"
    result = json.loads(next(reference_directory.glob("simplecil-cifar100-B0Inc5-*")).read_bytes())
    for index in range(2000):
        result["spec"] |= {"method": f"method-{index % 20}", "dataset": f"set-{index // 20 % 10}", "seed": index // 200}
        (work_directory / f"{index}.json").write_text(json.dumps(result))
    print_row("`report`, 2,000 runs of 20 stages", time_command("report", "--results", work_directory, repeat_count=3))


def benchmark_cached(work_directory, size, methods, backbone):
    prepare_synthetic_dataset(work_directory, SIZES[size])
    run_in_subprocess(fill_feature_cache, backbone)
    for method in methods or FEATURE_METHODS:
        adapter_options = ["--set", "adapter=false"] * method.startswith(("ranpac", "ncptm"))
        epoch_options = ["--set", "epochs=1"] * method.startswith(("joint", "ncptm"))
        for split in SIZES[size].splits:
            arguments = ["run", method, *adapter_options, *epoch_options, "--split", split]
            result = time_command(*arguments, "--backbone", backbone, "--results", work_directory / "results")
            paths = Path(os.environ["CILBENCH_HOME"]).glob(f"checkpoints/{method}-{DATASET_NAME}-{split}-*/*")
            checkpoint_megabytes = sum(path.stat().st_size for path in paths) / 1e6
            print_row(
                f"`{' '.join(arguments)}`, cached features", f"{result}; {checkpoint_megabytes:,.1f} MB checkpoint"
            )


def benchmark_cold(work_directory, size, split, methods):
    prepare_synthetic_dataset(work_directory, SIZES[size])
    weights_path = work_directory / "model.safetensors"
    run_in_subprocess(write_random_backbone, weights_path, SIZES[size].input_size)
    options = "--split", split, "--backbone", weights_path, "--results", work_directory / "results"
    for method in methods:
        epoch_options = ["--set", "epochs=1"] + ["--set", "adapter_epochs=1"] * method.startswith("ncptm")
        print_row(f"`run {method} --split {split}`, cold", time_command("run", method, *options, *epoch_options))
        time_command("clean", "features", "tuned")


def benchmark_prepare(work_directory, directories):
    for directory in directories:
        image_paths = [path.resolve() for path in directory.rglob("*") if path.suffix in (".png", ".jpg")]
        replicated_directory = work_directory / directory.name  # ten symlinks to each class directory
        for class_index, class_directory in enumerate(sorted({path.parent for path in image_paths})):
            (replicated_directory / class_directory.name).mkdir(parents=True, exist_ok=True)
            for copy_index in range(10):
                (replicated_directory / class_directory.name / f"{copy_index}-{class_index}").symlink_to(
                    class_directory
                )
        for source, copy_count in ((directory, 1), (replicated_directory, 10)):
            print_row(
                f"`prepare --no-features`, {directory.name}, {copy_count * len(image_paths):,} images",
                time_command("prepare", f"copies-{copy_count}", "--from", source, "--no-features"),
            )
        time_command("clean", "datasets")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    subparsers.add_parser("reading").set_defaults(benchmark=benchmark_reports)
    cached_parser = subparsers.add_parser("cached")
    cached_parser.set_defaults(benchmark=benchmark_cached)
    cached_parser.add_argument("size", choices=SIZES)
    cached_parser.add_argument("methods", nargs="*")
    cached_parser.add_argument("--backbone", default="in21k")
    cold_parser = subparsers.add_parser("cold")
    cold_parser.set_defaults(benchmark=benchmark_cold)
    cold_parser.add_argument("size", choices=SIZES)
    cold_parser.add_argument("split")
    cold_parser.add_argument("methods", nargs="+")
    importing_parser = subparsers.add_parser("importing")
    importing_parser.set_defaults(benchmark=benchmark_prepare)
    importing_parser.add_argument("directories", nargs="+", type=Path)
    return vars(parser.parse_args())


if __name__ == "__main__":
    arguments = parse_arguments()
    with TemporaryDirectory() as work_directory, TemporaryDirectory() as os.environ["CILBENCH_HOME"]:
        arguments.pop("benchmark")(Path(work_directory), **arguments)
