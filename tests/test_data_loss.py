"""No command destroys a file or a dataset that cannot be recreated."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import encode_image, make_png, make_result
from PIL import Image

import cilbench
from cilbench import CilbenchError
from cilbench.data.manifest import load_manifest
from cilbench.data.unprepared import open_training_images
from cilbench.experiment import plan
from cilbench.filesystem import acquire_lock
from cilbench.reports.report import SUFFIX_BY_FORMAT

CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def write_images(directories, root="new"):
    """Write two distinct images to each of the space-separated `directories`."""
    for directory_index, directory in enumerate(directories.split()):
        Path(root, directory).mkdir(parents=True, exist_ok=True)
        for index in range(2):
            Path(root, directory, f"{index}.png").write_bytes(make_png([*root.encode(), directory_index, index]))
    return Path(root)


@pytest.fixture
def model_path(run_method):
    return cilbench.export(run_method("simplecil"), "model.safetensors")


@pytest.fixture
def report():
    return cilbench.report([make_result()])


def test_report_does_not_replace_inputs(model_path, report):
    Path("index.csv").write_text("path,label\na.png,wren\n")
    Path("method.py").write_text("import torch\n")
    for path in (model_path, *Path("results/runs").glob("*.json"), Path("index.csv"), Path("method.py")):
        expected = path.read_bytes()
        with pytest.raises(CilbenchError, match="is not a report"):
            report.save(path)
        assert path.read_bytes() == expected


def test_report_replaces_reports_through_symlink_and_preserves_mode(report):
    target, link = Path("target"), Path("link")
    target.touch(0o600)
    link.symlink_to(target)
    for format in [*SUFFIX_BY_FORMAT, "table"]:
        report.save(link, format)
    assert (link.readlink(), stat.S_IMODE(target.stat().st_mode)) == (target, 0o600)
    assert target.read_text() == f"{report}\n"
    target.chmod(0o400)
    with pytest.raises(CilbenchError, match="read-only"):
        report.save(link)


def test_report_writes_to_fifo_and_appends_to_descriptor(report):
    os.mkfifo("fifo")
    with os.fdopen(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        report.save("fifo")
        assert reader.read().decode() == f"{report}\n"
    with Path("log").open("a") as log:
        print("first line", file=log, flush=True)
        report.save(f"/dev/fd/{log.fileno()}")
    assert Path("log").read_text() == f"first line\n{report}\n"


def test_export_rejects_other_method_other_extension_and_read_only_model(model_path, run_method):
    expected, other_result = model_path.read_bytes(), run_method("ranpac", settings={"projection": 8, "epochs": 1})
    with pytest.raises(CilbenchError, match="another method or backbone: simplecil"):
        cilbench.export(other_result, model_path)
    with pytest.raises(CilbenchError, match=r"does not end in \.safetensors"):
        cilbench.export(other_result, "model.onnx")
    model_path.chmod(0o444)
    with pytest.raises(CilbenchError, match="read-only"):
        cilbench.export("simplecil", model_path)
    with pytest.raises(CilbenchError, match="read-only"):
        cilbench.learn(model_path, write_images("owl"), **CPU_FP32)
    assert (model_path.read_bytes(), list(Path().glob("model.*"))) == (expected, [model_path])


def test_export_and_learn_preserve_mode_and_symlink(model_path):
    target = model_path.rename("legacy.pt")  # Earlier releases accepted any extension.
    target.chmod(0o600)
    model_path.symlink_to(target)
    cilbench.export("simplecil", model_path)
    assert cilbench.learn(target, write_images("owl"), **CPU_FP32) == ["owl"]
    assert (model_path.readlink(), stat.S_IMODE(target.stat().st_mode)) == (target, 0o600)


def prepare_birds(path, **options):
    return cilbench.prepare("birds", path, features=False, **options)


@pytest.mark.parametrize("use_csv", [False, True])
@pytest.mark.parametrize("change", ["none", "empty", "delete", "overwrite"])
def test_clean_all_deletes_dataset_only_if_source_has_every_image(change, use_csv):
    source = write_images("owl wren")
    Path("index.csv").write_text(
        "path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in source.glob("*/*"))
    )
    manifest = prepare_birds("index.csv" if use_csv else source)
    match change:
        case "empty":
            shutil.rmtree(source)
            source.mkdir()
        case "delete":
            (source / "owl/0.png").unlink()
        case "overwrite":
            (source / "owl/0.png").write_bytes(make_png(0))
    only_copies = [entry.name for entry in cilbench.clean() if entry.is_only_copy]
    assert only_copies == (["datasets/birds"] if change in ("empty", "delete") else [])
    cilbench.clean("all")
    assert load_manifest("birds") == (None if change == "none" else manifest)


def test_prepare_replaces_only_copy_only_with_force():
    first, second = write_images("owl wren", "first"), write_images("cat dog", "second")
    prepare_birds(first)
    assert prepare_birds(second).classes == ["cat", "dog"]  # `first` still has the replaced images.
    moved = second.rename("moved")
    manifest = prepare_birds(moved)
    shutil.rmtree(moved)
    for path in (first, shutil.copytree(first, moved)):
        with pytest.raises(CilbenchError, match=r"lacks 4 images of birds.*only copy"):
            prepare_birds(path)
        assert load_manifest("birds") == manifest
    assert prepare_birds(first, force=True).classes == ["owl", "wren"]
    (first / "owl/0.png").write_bytes(make_png(0))
    assert prepare_birds(first).classes == ["owl", "wren"]


def read_new_classes(path):
    with open_training_images(Path(path), ["cat"], ignore_metadata=False) as (_, labels, _):
        return " ".join(sorted(set(labels)))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("owl", "owl"),
        ("owl/2023 owl/2024 wren/2023", "owl wren"),
        ("train/owl train/wren", "owl wren"),
        ("birds/train/owl birds/val/owl birds/test/owl birds/test/cat", "owl"),
        ("train/owl test/owl val/unknown", "owl"),
    ],
)
def test_learn_reads_unambiguous_layouts(directories, expected):
    assert read_new_classes(write_images(directories)) == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("sparrow/2023", "'sparrow' could be one class"),
        ("sparrow/train", "'sparrow' could be one class"),
        ("train/sparrow/2023 train/sparrow/2024 val/sparrow", "'train/sparrow' could be one class"),
        ("owl val/wren", "'val' could be one class"),
        ("train/owl val/owl val/wren", "no training images: wren"),
        ("train/owl test/owl val/wren", "no training images: wren"),
        ("owl/train owl/test wren/val", "no training images: wren"),
    ],
)
def test_learn_rejects_ambiguous_layouts_and_classes_without_training_images(directories, message):
    with pytest.raises(CilbenchError, match=message):
        read_new_classes(write_images(directories))


def test_learn_rejects_csv_class_that_has_only_validation_images():
    write_images("owl wren")
    rows = "path,label,split", "new/owl/0.png,owl,train", "new/owl/1.png,owl,test", "new/wren/0.png,wren,val"
    Path("index.csv").write_text("\n".join(rows))
    with pytest.raises(CilbenchError, match="no training images: wren"):
        read_new_classes("index.csv")


def test_learn_does_not_add_subdirectories_of_one_class_to_model(model_path):
    expected = model_path.read_bytes()
    with pytest.raises(CilbenchError, match="'sparrow' could be one class"):
        cilbench.learn(model_path, write_images("sparrow/2023 sparrow/2024"), **CPU_FP32)
    assert model_path.read_bytes() == expected


DECODE_SCRIPT = """
import resource, sys
from pathlib import Path
from PIL import Image
from cilbench.data.decode import hash_image
Image.init()
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (90 << 20), resource.RLIM_INFINITY))
for path in sys.argv[1:]:
    try:
        hash_image(Path(path).read_bytes())
    except Exception as error:
        print("memory" if isinstance(error, MemoryError) else "corrupt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_decoder_out_of_memory_is_not_reported_as_corrupt_image():
    image = Image.new("RGB", (4000, 4000))
    files = {
        "progressive.jpg": encode_image(image, "JPEG", progressive=True, subsampling=0),
        "lossless.webp": encode_image(image, "WEBP", lossless=True, method=0, quality=0),
        "truncated.png": make_png(0)[:100],
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", DECODE_SCRIPT, *files], text=True)
    assert output.split() == ["memory", "memory", "corrupt"]


KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from cilbench.filesystem import open_atomic
with open_atomic(Path(sys.argv[1])), open_atomic(Path(sys.argv[2])):
    os._exit(0)
"""


def test_clean_deletes_partial_files_of_killed_process(tmp_path, cache_directory):
    dataset_directory = cache_directory / "datasets/birds"
    arguments = "model.safetensors", dataset_directory / f"{'0' * 32}.images"
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, *arguments], check=True)
    with acquire_lock("prepare", "birds", description="preparing birds"):
        cilbench.clean("all")
    assert [path.parent for path in tmp_path.rglob("*.partial")] == [dataset_directory]
    cilbench.clean("partial")
    assert list(tmp_path.rglob("*.partial")) == []


def test_run_uses_version_prepared_while_backbone_loads(vit_file, monkeypatch):
    def prepare_and_resolve(name):
        prepare_birds(write_images("owl wren kite"))
        return resolve_backbone(name)

    prepare_birds(write_images("owl wren"))
    resolve_backbone = plan.resolve_backbone
    monkeypatch.setattr(plan, "resolve_backbone", prepare_and_resolve)
    [result] = cilbench.run("simplecil", "birds", backbone=vit_file, **CPU_FP32)
    assert (result.spec.data_fingerprint, result.stages[-1].classes) == (load_manifest("birds").fingerprint, 3)
