"""Downloads, tested with the real client against a fault-injecting HTTP server on loopback."""

import builtins
import errno
import hashlib
import io
import pickle
import tarfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import numpy as np
import pytest
from helpers import make_png

import cilbench
from cilbench import CilbenchError
from cilbench.data import catalog
from cilbench.data.decode import decode_image
from cilbench.data.manifest import load_all_manifests
from cilbench.data.splits import Split
from cilbench.data.store import ImageStore

ERROR_PAGE = b"<!DOCTYPE html><html><title>Quota exceeded</title>Sign in to continue</html>"
BUILTIN_TABLES = catalog._read_builtin_catalog()


class RecordedRequest(NamedTuple):
    behavior: str
    start_offset: int  # from the Range header; 0 without one


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Serves `/<behavior>/<file name>`. `server.behavior_override` replaces the behavior in the URL."""

    def do_GET(self):
        _, behavior, name = self.path.split("/")
        behavior = self.server.behavior_override or behavior
        content, range_header = self.server.files.get(name), self.headers["Range"]
        requested_offset = int(range_header.removeprefix("bytes=").partition("-")[0]) if range_header else 0
        self.server.requests.append(RecordedRequest(behavior, requested_offset))
        if behavior == "not-found":
            return self.send_body(404, ERROR_PAGE)
        if behavior == "html":
            return self.send_body(200, ERROR_PAGE, {"Content-Type": "text/html"})
        if behavior == "login":
            return self.send_body(302, b"", {"Location": f"/require-cookie/{name}", "Set-Cookie": "pass=1; Path=/"})
        if behavior == "require-cookie" and self.headers["Cookie"] != "pass=1":
            return self.send_body(403, ERROR_PAGE)
        if behavior == "corrupt":
            content = content[:-1] + b"?"
        offset = 0 if behavior == "ignore-range" else requested_offset
        headers = {"Content-Range": f"bytes {offset}-{len(content) - 1}/{len(content)}"} if offset else {}
        is_truncated = behavior == "truncate-always" or (
            behavior in ("truncate-once", "ignore-range") and len(self.server.requests) == 1
        )
        max_bytes = max(0, len(content) * 2 // 3 - offset) if is_truncated else None
        return self.send_body(206 if offset else 200, content[offset:], headers, max_bytes)

    def send_body(self, status, body, headers=(), max_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:max_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("cilbench.data.download.RETRIES", 1)
    monkeypatch.setattr("time.sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.files, server.requests, server.behavior_override = {}, [], None
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def serve_dataset(server, monkeypatch):
    """Replace the built-in catalog with entries for small archives on `server`, so that no real URL remains."""
    tables = {}
    monkeypatch.setattr(catalog, "_read_builtin_catalog", lambda: tables)

    def serve_dataset(name, members, behaviors=("normal",), release="archive", **overrides):
        file_name = BUILTIN_TABLES[name][release]["file"]
        server.files[file_name] = content = build_archive(file_name, members)
        urls = [f"http://127.0.0.1:{server.server_port}/{behavior}/{file_name}" for behavior in behaviors]
        metadata = {key: value for key, value in BUILTIN_TABLES[name].items() if key not in ("archive", "original")}
        archive = {"file": file_name, "md5": hashlib.md5(content).hexdigest(), "urls": urls}
        counts = {"classes": 3, "train": 6, "test": 3}
        tables[name] = metadata | tables.get(name, {}) | counts | {release: archive} | overrides
        return content

    return serve_dataset


def build_archive(file_name, members):
    buffer = io.BytesIO()
    if file_name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=buffer, mode="w" if file_name.endswith(".tar") else "w:gz") as archive:
            for name, data in members.items():
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def make_archive_members(prefix="cub/", classes=("a", "b", "c"), image_size=8):
    directories = [f"{prefix}{subset}/{label}" for label in classes for subset in ("train", "train", "test")]
    return {f"{directory}/{seed}.png": make_png(seed, image_size) for seed, directory in enumerate(directories)}


LARGE_MEMBERS = make_archive_members(image_size=300)  # spans several of gdown's chunks


def make_cifar_batches(seed=0):
    """Return the archive members, their checksums, and the pixels, [9, 3072]."""
    pixels = np.random.default_rng(seed).integers(256, size=(9, 3072), dtype=np.uint8)
    batches = {
        "train": {"data": pixels[:6], "fine_labels": [0, 1, 2] * 2, "filenames": list("abcdef")},
        "test": {"data": pixels[6:], "fine_labels": [0, 1, 2], "filenames": list("ghi")},
        "meta": {"fine_label_names": ["apple", "bear", "cup"]},
    }
    pickles = {name: pickle.dumps(batch, protocol=2) for name, batch in batches.items()}
    checksums = {name: hashlib.md5(data).hexdigest() for name, data in pickles.items()}
    return {f"cifar-100-python/{name}": data for name, data in pickles.items()}, checksums, pixels


def test_prepare_all_reads_published_layouts(serve_dataset, run_cli, cache_directory):
    members, checksums, pixels = make_cifar_batches()
    serve_dataset("cifar100", members, pickles=checksums)
    prefixes = {"cub": "cub/", "imagenet-r": "", "imagenet-a": "imagenet-a/", "objectnet": "objectnet/"}
    for name, prefix in prefixes.items():
        serve_dataset(name, make_archive_members(prefix))
    serve_dataset("omnibenchmark", make_archive_members("omnibenchmark/", ("4", "10", "303")))
    serve_dataset("vtab", make_archive_members("vtab-cil/vtab/") | {"vtab-cil/note.txt": b"five domains"})
    result = run_cli("prepare", "all", "--no-features")
    assert (result.exit_code, result.stdout.count("6 training and 3 test images (checksum verified)")) == (0, 7)
    assert result.stderr.index("forbids tuning") < result.stderr.index("Downloading objnet.tgz")
    manifests = load_all_manifests()
    assert (manifests["omnibenchmark"].classes, manifests["vtab"].shuffle) == (["10", "303", "4"], False)
    assert sum(path.is_file() for path in (cache_directory / "datasets").rglob("*")) == 7 * 3
    assert list((cache_directory / "downloads").iterdir()) == []
    store = ImageStore(manifests["cifar100"])
    [index] = np.flatnonzero(store.is_test & (store.labels == 1))
    image = decode_image(store.read_image(index), ignore_metadata=True)
    assert np.array_equal(np.asarray(image).transpose(2, 0, 1).ravel(), pixels[7])


def test_prepare_all_continues_after_failure(serve_dataset, run_cli):
    serve_dataset("cub", make_archive_members(), ["html"])
    serve_dataset("vtab", make_archive_members())
    result = run_cli("prepare", "all", "--no-features")
    assert (result.exit_code, list(load_all_manifests())) == (1, ["vtab"])
    assert result.stderr.endswith("above: cub.\n")


@pytest.mark.parametrize(
    "behaviors", ["truncate-once", "ignore-range", "login", "html not-found corrupt truncate-always normal"]
)
def test_download_recovers_from_server_faults_and_is_not_repeated(serve_dataset, server, behaviors):
    serve_dataset("cub", LARGE_MEMBERS, behaviors.split())
    manifest = cilbench.prepare("cub", features=False)
    assert (manifest.partition, manifest.train, manifest.test) == ("checksum verified", 6, 3)
    assert (server.requests[-1].start_offset > 0) == (behaviors == "truncate-once")  # the only resumable case
    server.requests.clear()
    assert (cilbench.prepare("cub", features=False), server.requests) == (manifest, [])


@pytest.mark.parametrize(
    ("behavior", "message"),
    [("html", "HTML page"), ("not-found", "404"), ("corrupt", "expected MD5"), ("truncate-always", "was interrupted")],
)
def test_failed_download_prints_hint_and_retry_succeeds(serve_dataset, server, run_cli, behavior, message):
    serve_dataset("cub", LARGE_MEMBERS, [behavior])
    result = run_cli("prepare", "cub", "--no-features")
    assert (result.exit_code, load_all_manifests()) == (1, {})
    assert message in result.stderr
    assert result.stderr.endswith(f"/{behavior}/cub.zip in a browser, then run: cilbench prepare cub --from cub.zip\n")
    server.behavior_override = "normal"
    assert run_cli("prepare", "cub", "--no-features").exit_code == 0
    assert load_all_manifests()["cub"].partition == "checksum verified"
    assert (server.requests[-1].start_offset > 0) == (behavior == "truncate-always")


def test_quota_page_does_not_corrupt_partial_download(serve_dataset, server):
    archive_size = len(serve_dataset("cub", LARGE_MEMBERS))
    for behavior, message in [("truncate-always", "was interrupted"), ("html", "HTML page")]:
        server.behavior_override = behavior
        with pytest.raises(CilbenchError, match=message):
            cilbench.prepare("cub", features=False)
    server.behavior_override = None
    assert cilbench.prepare("cub", features=False).partition == "checksum verified"
    assert archive_size // 2 < server.requests[-1].start_offset <= archive_size * 2 // 3


def test_enospc_during_download_or_ingestion_is_recoverable(serve_dataset, monkeypatch):
    serve_dataset("cub", make_archive_members())

    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FullDiskFile(io.BytesIO):
        write = raise_enospc

    def open_on_full_disk(path, mode="r", *args, original_open=builtins.open, **kwargs):
        return FullDiskFile() if mode == "ab" else original_open(path, mode, *args, **kwargs)

    for target, replacement in {"builtins.open": open_on_full_disk, "os.fsync": raise_enospc}.items():
        with monkeypatch.context() as patch, pytest.raises(CilbenchError, match=r"(?s)No space left.*cub --from"):
            patch.setattr(target, replacement)
            cilbench.prepare("cub", features=False)
        assert load_all_manifests() == {}
    assert cilbench.prepare("cub", features=False).train == 6


def test_concurrent_prepares_download_once(serve_dataset, server):
    serve_dataset("cub", LARGE_MEMBERS)
    with ThreadPoolExecutor() as executor:
        first, second = executor.map(lambda name: cilbench.prepare(name, features=False), ["cub", "cub"])
    assert (first, len(server.requests), len(ImageStore(first).labels)) == (second, 1, 9)


def test_partition_label_reflects_checksum_and_counts(serve_dataset, tmp_path):
    (archive_path := tmp_path / "cub.zip").write_bytes(serve_dataset("cub", make_archive_members()))
    from_archive = cilbench.prepare("cub", archive_path, features=False)
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(directory := tmp_path / "data")
    from_directory = cilbench.prepare("cub", directory, features=False)
    assert (from_archive.partition, from_directory.partition) == ("checksum verified", "counts match")
    assert from_archive.fingerprint == from_directory.fingerprint
    (directory / "cub/train/a/0.png").rename(directory / "cub/test/a/0.png")
    assert cilbench.prepare("cub", directory, features=False).partition == "other partition"


def test_count_mismatch_reports_expected_and_actual_counts(serve_dataset):
    serve_dataset("cub", make_archive_members(), train=7)
    with pytest.raises(CilbenchError, match="Expected 7 / 3 training / test images in cub, got 6 / 3"):
        cilbench.prepare("cub", features=False)
    serve_dataset("cub", make_archive_members(), classes=200)
    with pytest.raises(CilbenchError, match="200 classes, but this source has 3"):
        cilbench.prepare("cub", features=False)
    assert load_all_manifests() == {}


@pytest.mark.parametrize(("name", "prefix"), [("cub", "CUB_200_2011/images"), ("imagenet-a", "imagenet-a")])
def test_original_release_gets_sampled_test_set(serve_dataset, name, prefix):
    images = {f"{prefix}/{'abc'[min(seed // 100, 2)]}/{seed}.jpg": make_png(seed) for seed in range(201)}
    text_files = {f"{prefix.partition('/')[0]}/README.txt": b"", "attributes.txt": b""}
    serve_dataset(name, images | text_files, release="original")
    manifest = cilbench.prepare(name, source="original", features=False)
    assert (manifest.partition, manifest.classes) == ("other partition", ["a", "b", "c"])
    assert (manifest.train, manifest.test) == (160, 41)
    store = ImageStore(manifest)
    assert store.is_test[store.labels == 2].tolist() == [False]  # a class's only image is used for training


def test_user_catalog_download_follows_changes_to_entry(serve_dataset, server):
    md5 = hashlib.md5(serve_dataset("cub", make_archive_members())).hexdigest()
    url = f"http://127.0.0.1:{server.server_port}/normal/cub.zip"

    def prepare_with_keys(extra_toml):
        archive = f'archive = {{ file = "moths.zip", md5 = "{md5}", urls = ["{url}"] }}'
        Path("datasets.toml").write_text(f"[moths]\n{archive}\n{extra_toml}")
        return cilbench.prepare("moths", features=False)

    manifest = prepare_with_keys("")
    assert (manifest.partition, manifest.split) == ("own images", "B0Inc2")
    assert prepare_with_keys('split = "B0Inc1"').split == "B0Inc1"
    with pytest.raises(CilbenchError, match="Expected any / 99 training / test images in moths, got 6 / 3"):
        prepare_with_keys('split = "B0Inc1"\ntest = 99')


def test_pickle_is_loaded_only_if_checksum_matches(serve_dataset, tmp_path, monkeypatch):
    members, checksums, _ = make_cifar_batches()
    serve_dataset("cifar100", members, pickles=checksums)
    modified_members, _, _ = make_cifar_batches(seed=1)
    (archive_path := tmp_path / "cifar.tar.gz").write_bytes(build_archive(archive_path.name, modified_members))
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("pickle.loads was called"))
    with pytest.raises(CilbenchError, match=f"not the published file \\(expected MD5 {checksums['train']}"):
        cilbench.prepare("cifar100", archive_path, features=False)
    with pytest.raises(CilbenchError, match="contains no images"):
        cilbench.prepare("custom", archive_path, features=False)


def test_packaged_catalog_equals_top_level_file():
    assert tomllib.loads((Path(__file__).parents[1] / "datasets.toml").read_text("utf-8")) == BUILTIN_TABLES


def test_builtin_catalog_has_published_counts_and_required_keys():
    configs = {name: config for name, config in catalog.load_catalog().items() if name in catalog.list_benchmarks()}
    assert {name: config.counts for name, config in configs.items()} == {
        "cifar100": (100, 50_000, 10_000),
        "cub": (200, 9430, 2358),
        "imagenet-r": (200, 24_000, 6000),
        "imagenet-a": (200, 5981, 1519),
        "objectnet": (200, 26_509, 6628),
        "omnibenchmark": (300, 89_697, 5985),
        "vtab": (50, 1796, 8619),
    }
    for config in configs.values():
        assert config.model_fields_set >= {"title", "archive", "licence", "citation"}
        assert (config.preprocess, config.classes % Split.parse(config.split).increment) == ("paper", 0)
