"""Every supported source format yields the same dataset as the reference layout, or an error that names the cause."""

import io
import json
import shutil
import struct
import tarfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encode_image, make_noise_image, make_png
from PIL import ExifTags, Image, ImageOps

import cilbench
from cilbench import CilbenchError
from cilbench.data.decode import decode_image, hash_image
from cilbench.data.manifest import load_manifest
from cilbench.data.store import ImageStore

CLASSES = ["grünfink", "red kite", "wren"]
SAMPLES = [(subset, CLASSES[seed % 3], seed) for seed, subset in enumerate(["train"] * 9 + ["test"] * 3)]


def write_files(files, directory="source"):
    for name, content in files.items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return Path(directory)


def make_layout(pattern="{subset}/{label}/{seed}.png", **subset_names):
    return {
        pattern.format(subset=subset_names.get(subset, subset), label=label, seed=seed): make_png(seed)
        for subset, label, seed in SAMPLES
    }


def prepare_source(path, name="birds"):
    return cilbench.prepare(name, path, features=False)


@pytest.fixture
def expected_fingerprint():
    """Prepare the dataset "reference" from the directory `reference`, and return its fingerprint."""
    manifest = prepare_source(write_files(make_layout(), "reference"), "reference")
    assert (manifest.classes, manifest.train, manifest.test, manifest.partition) == (CLASSES, 9, 3, "own images")
    return manifest.fingerprint


@pytest.mark.parametrize(
    "files",
    [
        make_layout(train="Train", test="TEST"),
        make_layout(test="val"),
        make_layout(train="TrainSet", test="TestSet"),
        make_layout(test="valid") | {"test/test/unlabeled.png": make_png(99)},
        make_layout(test="Valid"),
        make_layout("birds 2024/v2/{subset}/{label}/{seed}.png", test="validation"),
        make_layout("{subset}/{subset}/{label}/{seed}.png", train="seg_train", test="seg_test"),
        make_layout("{subset}/{label}/day {seed}/raw/photo é.PNG"),
        make_layout("{label}/{subset}/{seed}.png"),
        make_layout("{subset}/{label}/{seed}"),
        {unicodedata.normalize("NFD", name): content for name, content in make_layout().items()},
        make_layout() | {"val/wren/unused.png": make_png(99), "preview.png": make_png(98)},
    ],
)
def test_layout_variants_have_same_fingerprint(expected_fingerprint, files):
    assert prepare_source(write_files(files)).fingerprint == expected_fingerprint


@pytest.mark.parametrize("archive_format", [None, "zip", "tar", "gztar"])
def test_hidden_and_non_image_files_are_skipped_and_counted(expected_fingerprint, capsys, archive_format):
    non_images = [".DS_Store", "train/wren/.DS_Store", "train/wren/Thumbs.db", "train/wren/notes.txt", "README.md"]
    hidden_images = ["__MACOSX/train/wren/._2.png", "train/.ipynb_checkpoints/2.png", "train/wren/._2.png"]
    files = make_layout() | dict.fromkeys(non_images, b"\0data") | dict.fromkeys(hidden_images, make_png(50))
    directory = write_files(files)
    source = shutil.make_archive("birds", archive_format, ".", directory) if archive_format else directory
    assert prepare_source(source).fingerprint == expected_fingerprint
    assert "Skipped 8 files" in capsys.readouterr().err


def test_symlinks_are_followed_and_broken_symlink_is_reported(expected_fingerprint):
    source = write_files({name: content for name, content in make_layout().items() if name != "train/wren/2.png"})
    (source / "train/wren/2.png").symlink_to(Path("reference/train/wren/2.png").absolute())
    (source / "train/wren/cycle").symlink_to("..")
    assert prepare_source(source).fingerprint == expected_fingerprint
    (source / "train/wren/broken.png").symlink_to("missing")
    with pytest.raises(CilbenchError, match=r"Cannot read train/wren/broken\.png"):
        prepare_source(source)


@pytest.mark.parametrize("image_format", ["WEBP", "BMP", "TIFF"])
def test_lossless_formats_have_same_fingerprint(expected_fingerprint, image_format):
    files = {
        f"{subset}/{label}/{seed}.{image_format}": encode_image(make_noise_image(seed), image_format, lossless=True)
        for subset, label, seed in SAMPLES
    }
    assert prepare_source(write_files(files)).fingerprint == expected_fingerprint


def test_color_modes_decode_to_displayed_pixels():
    gray, color = make_noise_image(0).convert("L"), make_noise_image(1)
    palette = color.quantize()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    rotated_file = encode_image(color.rotate(90), exif=exif)
    cases = [
        (encode_image(gray), gray),
        (encode_image(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)), gray),
        (encode_image(palette), palette),
        (encode_image(color.convert("CMYK"), "TIFF"), color),
        (encode_image(color.convert("RGBA")), color),
        (encode_image(Image.new("RGBA", (8, 8), (10, 20, 30, 0))), Image.new("RGB", (8, 8), "white")),
        (rotated_file, color),
    ]
    for data, expected in cases:
        assert decode_image(data, ignore_metadata=False).tobytes() == expected.convert("RGB").tobytes()
        assert hash_image(data)[0] == hash_image(encode_image(expected.convert("RGB")))[0]
    assert decode_image(rotated_file, ignore_metadata=True).tobytes() == color.rotate(90).tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_matches_pillow(orientation, image_format):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encode_image(make_noise_image(0), image_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert decode_image(data, ignore_metadata=False).tobytes() == expected.tobytes()


def test_malformed_exif_is_ignored():
    assert hash_image(encode_image(make_noise_image(0), exif=b"Exif\0\0malformed")) == hash_image(make_png(0))


@pytest.mark.parametrize(
    ("directories", "invalid_name"),
    [
        ("Train/cat Train/dog Test Meta", "Train"),
        ("train/cat train/dog holdout/cat holdout/dog", "train"),
        ("images/cat images/dog docs", "images"),
        ("train/images train/masks test/images test/masks", "images"),
        ("rose tulip flowers/rose flowers/tulip", "flowers"),
    ],
)
def test_parent_of_class_directories_is_rejected_as_class(directories, invalid_name):
    files = {f"{directory}/{seed}.png": make_png(seed) for directory in directories.split() for seed in range(2)}
    with pytest.raises(CilbenchError, match=f"'{invalid_name}' does not appear to be a class directory"):
        prepare_source(write_files(files))


def test_train_is_valid_class_name():
    names = ["bus/a", "bus/b", "car/a", "car/b", "train/steam/a", "train/diesel/a"]
    source = write_files({f"{name}.png": make_png(seed) for seed, name in enumerate(names)})
    assert prepare_source(source).classes == ["bus", "car", "train"]


def test_duplicate_images_and_untested_classes_log_warnings(capsys):
    duplicates = {"test/wren/copy.png": make_png(2), "train/owl/a.png": make_png(0), "train/owl/b.png": make_png(1)}
    manifest = prepare_source(write_files(make_layout() | duplicates))
    assert (manifest.train, manifest.test) == (11, 4)
    stderr = capsys.readouterr().err
    assert "Classes with no test images: owl\n" in stderr
    assert "1 image in both the training and test sets" in stderr
    assert "2 images in several classes" in stderr


def make_oversized_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    return make_png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + make_png(0)[33:]


@pytest.mark.parametrize(
    ("extra_files", "message"),
    [
        ({"train/wren/truncated.jpg": encode_image(make_noise_image(0, 64), "JPEG")[:900]}, r"wren/truncated\.jpg"),
        ({"train/wren/empty.png": b""}, r"wren/empty\.png \(corrupt"),
        ({"train/wren/phone.HEIC": b"\0\0\0\x18ftypheic"}, r"Unsupported image format: train/wren/phone\.HEIC"),
        ({"train/wren/no-suffix": b"\0\0\0\x18ftypheic"}, "wren/no-suffix .*unsupported format"),
        ({"train/wren/oversized.png": make_oversized_png()}, r"oversized\.png.*500 megapixels"),
        ({"train/wren/scan": bytes(128) + b"DICM"}, "wren/scan .*unsupported format"),
        ({"train/wren/.remote.jpg.icloud": b""}, r"iCloud placeholders: train/wren/\.remote"),
        ({"train/wren/12bit.png": encode_image(Image.new("I;16", (8, 8), 4000))}, r"12bit\.png.*only 4000 of 65535"),
        ({"test/owl/0.png": make_png(50)}, "no training images: owl"),
        ({"train/Wren/0.png": make_png(50)}, "'Wren' and 'wren' differ only in case"),
    ],
)
def test_invalid_source_is_reported_and_previous_version_is_kept(
    expected_fingerprint, cache_directory, extra_files, message
):
    previous_files = sorted(cache_directory.glob("datasets/*/*"))
    with pytest.raises(CilbenchError, match=message):
        prepare_source(write_files(make_layout() | extra_files), "reference")
    assert load_manifest("reference").fingerprint == expected_fingerprint
    assert sorted(cache_directory.glob("datasets/*/*")) == previous_files


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_is_rejected(archive_format):
    archive = Path(shutil.make_archive("birds", archive_format, write_files(make_layout())))
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(CilbenchError, match="not a valid zip or tar"):
        prepare_source(archive)


def test_archive_members_are_never_extracted(tmp_path):
    members = make_layout() | {"../../escaped.png": make_png(0), f"{tmp_path}/absolute.txt": b"x"}
    with tarfile.open("birds.tar", "w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert prepare_source("birds.tar").train == 9
    assert [*tmp_path.parent.glob("escaped*"), *tmp_path.rglob("escaped*"), *tmp_path.rglob("absolute*")] == []


def test_oversized_tar_member_is_rejected_from_header():
    (member := tarfile.TarInfo("train/wren/oversized.png")).size = 3 * 10**9
    Path("birds.tar").write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(CilbenchError, match=r"oversized\.png is 3\.0 GB; the limit for one image is 2 GB"):
        prepare_source("birds.tar")


@pytest.mark.parametrize(
    ("header", "row_template", "encoding"),
    [
        ("path,label,split\n", "{path},{label},{subset}\n", "utf-8"),
        ("My birds\r\n\r\nSplit;File name;Class\r\n", '{subset};"{windows_path}"; {label} \r\n;;\r\n', "utf-8-sig"),
        ("filepaths,labels,data set\n", '"{path}" ,{label},{subset}\n', "utf-8"),
        ("id\tlabel\tpath\tsplit\n", "7\t\u200b{label}\0\t./{path}\t{subset}\n", "utf-8"),
    ],
)
def test_csv_dialects_have_same_fingerprint(expected_fingerprint, header, row_template, encoding):
    text = header
    for subset, label, seed in SAMPLES:
        path = f"reference/{subset}/{label}/{seed}.png"
        text += row_template.format(path=path, windows_path=path.replace("/", "\\"), label=label, subset=subset)
    Path("birds.csv").write_bytes(text.encode(encoding))
    assert prepare_source("birds.csv").fingerprint == expected_fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,wren\n", "no header"),
        (b"path,label\nb.png,wren\n", "line 2: there is no image 'b.png'"),
        (b'path,label,note\na.png,wren,"big\nb.png,owl,\n', "line 2: a quote"),
        (b"path,label\na.png,wren,male\n", "line 2: expected 2 cells, got 3"),
        (b"path,label\na.png,#N/A\n", "line 2: a.png has no label"),
        (b"path,label\n~a.png,wren\n", "no image '~a.png'"),
        (b"path,label\na.png,\n", "line 2: a.png has no label"),
        (b"path,label,split\na.png,wren,holdout\n", "'holdout' is not"),
        (b"path,label,split\na.png,wren,train\nb.png,owl,\n", "line 3: the split is empty"),
        (b"path,label\na.png,wren\na.png,owl\n", "twice, on lines 2 and 3"),
        (b"path,label\na.png,gr\xfcnfink\n", "not UTF-8"),
    ],
)
def test_invalid_csv_is_rejected(content, message):
    with pytest.raises(CilbenchError, match=message):
        prepare_source(write_files({"a.png": make_png(0), "birds.csv": content}) / "birds.csv")


def write_parquet(path, rows, class_names=None):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": class_names}}}})}
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
    return path


def test_hugging_face_repository_is_read_and_validated(expected_fingerprint):
    class_names = CLASSES[::-1]
    Path("hub/data").mkdir(parents=True)
    for shard_subset in ("train", "test"):
        rows = [
            {"image": {"bytes": make_png(seed), "path": None}, "label": class_names.index(label)}
            for subset, label, seed in SAMPLES
            if subset == shard_subset
        ]
        write_parquet(f"hub/data/{shard_subset}-00000-of-00001.parquet", rows, class_names)
    write_files({"assets/logo.png": make_png(50), "figures/plot.png": make_png(51)}, "hub")
    assert prepare_source("hub").fingerprint == expected_fingerprint
    shard_directory = Path("hub/data").rename("hub/birds-dev")
    assert prepare_source("hub").fingerprint == expected_fingerprint
    shutil.copytree(shard_directory, "hub/cropped")
    with pytest.raises(CilbenchError, match="several directories: birds-dev, cropped"):
        prepare_source("hub")
    (shard_directory / "train-00000-of-00001.parquet").rename(shard_directory / "train-00000-of-00003.parquet")
    with pytest.raises(CilbenchError, match=r"Expected 3 files named train-.*, got 1"):
        prepare_source(shard_directory)


def test_parquet_split_column_is_detected_by_its_values(expected_fingerprint):
    rows = [{"img": make_png(seed), "label": label, "phase": subset} for subset, label, seed in SAMPLES]
    pq.write_table(pa.Table.from_pylist(rows), "birds.parquet")
    assert prepare_source("birds.parquet").fingerprint == expected_fingerprint


def test_parquet_duplicate_class_names_are_numbered_and_nan_label_is_rejected():
    def write_source(labels, class_names=None):
        rows = [{"image": make_png(seed), "label": label} for seed, label in enumerate(labels)]
        return write_parquet("birds.parquet", rows, class_names)

    manifest = prepare_source(write_source([0, 0, 1, 2], ["crane", "dog", "crane"]))
    assert manifest.classes == ["crane (0)", "crane (2)", "dog"]
    with pytest.raises(CilbenchError, match="row 3 has no label"):
        prepare_source(write_source([0, 0, 1, float("nan")]))


def test_manifest_with_newer_format_is_not_overwritten(expected_fingerprint, cache_directory):
    (manifest_path := cache_directory / "datasets/reference/manifest.json").write_text('{"format": 2}')
    with pytest.raises(CilbenchError, match="newer cilbench"):
        prepare_source("reference", "reference")
    assert manifest_path.read_text() == '{"format": 2}'


def test_deleted_source_keeps_dataset_and_rejects_force(expected_fingerprint):
    shutil.rmtree("reference")
    assert prepare_source(None, "reference").fingerprint == expected_fingerprint
    with pytest.raises(CilbenchError, match=r"(?s)no longer exists.*--from PATH"):
        cilbench.prepare("reference", features=False, force=True)


def test_changed_source_keeps_partition_and_features_and_marks_results_stale(vit_file, encoded_keys):
    source = write_files({f"{CLASSES[seed % 3]}/{seed}.png": make_png(seed) for seed in range(30)})

    def prepare_partition():
        store = ImageStore(cilbench.prepare("birds", source, backbone=vit_file))
        return dict(zip(store.get_keys(), store.is_test, strict=True))

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in source.rglob("*")}

    previous_partition = prepare_partition()
    [previous_result] = cilbench.run("simplecil", backbone=vit_file)
    write_files({"wren/new.png": make_png(100), "owl/0.png": make_png(101)})
    modification_times = get_modification_times()
    partition = prepare_partition()
    assert {key: partition[key] for key in previous_partition} == previous_partition
    assert (len(partition), len(encoded_keys)) == (32, 32)
    assert get_modification_times() == modification_times
    assert "Out of date: dataset birds has changed since the run" in str(cilbench.report())
    [result] = cilbench.run("simplecil", backbone=vit_file)
    assert (previous_result.stages[-1].classes, result.stages[-1].classes) == (3, 4)
    assert {stored.id for stored in cilbench.load_results()} - {previous_result.id} == {result.id}
    assert [record["runs"] for record in cilbench.report().records()] == [[result.id]]


def test_source_containing_output_directory_is_rejected(cache_directory):
    with pytest.raises(CilbenchError, match=r"(?s)contains the output directory.*CILBENCH_HOME"):
        prepare_source(write_files(make_layout(), cache_directory / "datasets/birds"))


def test_user_catalog_sets_relative_path_and_split(expected_fingerprint, monkeypatch):
    write_files({"datasets.toml": b'[Birds]\npath = "../reference"\nsplit = "b2 inc1"\n'}, "lab")
    monkeypatch.setenv("CILBENCH_DATASETS", "lab/datasets.toml")
    manifest = prepare_source(None)
    assert (manifest.fingerprint, manifest.split) == (expected_fingerprint, "B2Inc1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[birds]\npth = "x"', "Did you mean 'path'"),
        ("[cub]\ntrain = 5", "Only the urls .* not 'train'"),
        (f'[birds.pickles]\ntrain = "{"0" * 32}"', "'pickles' is restricted to built-in datasets"),
        ('path = "x"', "Expected a table"),
        ("[birds", "not valid TOML"),
    ],
)
def test_invalid_user_catalog_is_rejected(text, message):
    Path("datasets.toml").write_text(text)
    with pytest.raises(CilbenchError, match=message):
        prepare_source(None)
