import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.datasets import CIFAR10, EMNIST

from peer.errors import UserError
from peer.learning.learner import Learner
from peer.settings import Settings
from peer.tasks import cifar, cifar10, cifar100, emnist, fashion_mnist
from peer.tasks.task import Task
from tests.helpers import rwpeer

PIXELS = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize(("task", "count"), [(cifar10, 269_722), (cifar100, 470_004)])
def test_the_resnets_have_the_published_sizes(task, count):
    assert sum(weight.numel() for weight in task.model().parameters()) == count


def test_augmentation_is_a_crop_of_the_padded_image_flipped_or_not():
    torch.manual_seed(0)
    padded = np.pad(PIXELS[0], [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    allowed = torch.tensor(np.array(crops + [crop[:, ::-1] for crop in crops]))
    expected, _ = cifar.prepare([allowed, None], training=False)
    drawn, _ = cifar.prepare(
        [torch.tensor(PIXELS[:1]).expand(2000, -1, -1, -1), None], training=True
    )
    assert drawn.shape == (2000, 3, 32, 32)
    assert {image.numpy().tobytes() for image in drawn} == {e.numpy().tobytes() for e in expected}


def test_cifar_from_class_folders(tmp_path):
    for label, pixels in enumerate(PIXELS):
        folder = tmp_path / "train" / f"class{label}"
        folder.mkdir(parents=True)
        Image.fromarray(pixels).save(folder / "a.PNG")
        for stray in ("Thumbs.db", "._a.PNG"):
            (folder / stray).write_text("stray")
    images, labels = cifar10.train_data(tmp_path).tensors
    assert np.array_equal(images, PIXELS)
    assert labels.tolist() == list(range(10))
    with pytest.raises(UserError, match="10 class folders, not 100"):
        cifar100.train_data(tmp_path)
    with pytest.raises(UserError, match="test has 0 class folders"):
        cifar10.test_data(tmp_path)
    (folder / "a.PNG").write_bytes((folder / "a.PNG").read_bytes()[:500])
    with pytest.raises(UserError, match=r"class9/a\.PNG is damaged"):
        cifar10.train_data(tmp_path)


def test_cifar_is_downloaded_checked_and_read(tmp_path, monkeypatch):
    def md5(file):
        return hashlib.md5(file.read_bytes()).hexdigest()

    site, downloads = tmp_path / "site", tmp_path / "downloads"
    site.mkdir()
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(10, -1)
    (site / "batch").write_bytes(pickle.dumps({"data": rows, "labels": list(range(10))}))
    (site / "meta").write_bytes(pickle.dumps({"names": list("abcdefghij")}))
    with tarfile.open(site / "all.tar.gz", "w:gz") as archive:
        for name in ("batch", "meta"):
            archive.add(site / name, f"{CIFAR10.base_folder}/{name}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {
            "url": f"http://127.0.0.1:{server.server_port}/missing.tar.gz",
            "tgz_md5": md5(site / "all.tar.gz"),
            "train_list": [["batch", md5(site / "batch")]],
            "test_list": [],
            "meta": {"filename": "meta", "key": "names", "md5": md5(site / "meta")},
        }.items():
            monkeypatch.setattr(CIFAR10, name, value)
        monkeypatch.setattr(CIFAR10, "test_list", CIFAR10.train_list)
        monkeypatch.setattr(cifar, "DOWNLOADS", downloads)
        with pytest.raises(UserError, match=r"Cannot download CIFAR-10.*--data"):
            cifar10.train_data(downloads)
        monkeypatch.setattr(CIFAR10, "url", CIFAR10.url.replace("missing", "all"))
        assert np.array_equal(cifar10.train_data(downloads).tensors[0], PIXELS)
        server.shutdown()
    (downloads / CIFAR10.base_folder / "batch").write_bytes(b"rot")
    with pytest.raises(UserError, match="fails its checksum"):
        cifar10.train_data(downloads / CIFAR10.base_folder)


def test_emnist_as_torchvision_keeps_it_comes_upright(tmp_path):
    (raw := tmp_path / "EMNIST" / "raw").mkdir(parents=True)
    pixels, labels = PIXELS[:, :28, :28, 0], bytes(range(37, 47))
    for part in ("train", "test"):
        stem = f"emnist-balanced-{part}"
        header = struct.pack(">4I", 0x803, 10, 28, 28)
        (raw / f"{stem}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        (raw / f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 10) + labels)
    theirs = EMNIST(tmp_path, "balanced")
    images, classes = emnist.prepare(emnist.train_data(tmp_path).tensors, False)
    assert torch.equal(images[:, 0], theirs.data.mT / 255) and torch.equal(classes, theirs.targets)
    flags = ["--task", "emnist", "--model", "logistic", "--data", tmp_path, "--updates", 4]
    assert "model('logistic')" in rwpeer("simulate", *flags, "--out", tmp_path / "out").stdout
    state = load_file(tmp_path / "out" / "model.safetensors")
    assert {tuple(tensor.shape) for tensor in state.values()} == {(47, 784), (47,)}


def test_fashion_mnist_from_idx_files(tmp_path):
    with pytest.raises(UserError, match="has no train-images"):
        fashion_mnist.train_data(tmp_path)
    pixels, images = PIXELS[:, :28, :28, 0], tmp_path / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 10, 28, 28) + pixels.tobytes()))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I", 0x801, 10) + bytes(range(10))
    )
    batch = fashion_mnist.train_data(tmp_path).tensors
    assert np.array_equal(batch[0][:, 0], pixels)
    assert fashion_mnist.model()(fashion_mnist.prepare(batch, False)[0]).shape == (10, 10)
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"ubyte\.gz is damaged"):
        fashion_mnist.train_data(tmp_path)


def test_no_digit_is_in_both_the_training_and_the_test_data():
    task = Task(Settings())
    train, test = (
        {x.numpy().tobytes() for x, _ in task.dataset(f)} for f in ("train_data", "test_data")
    )
    assert (len(train), len(test), len(train | test)) == (1437, 360, 1797)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def model(:", "SyntaxError"),
        ("def model(): pass", r"has to define a function train_data\(\)"),
        ("model = list\ntrain_data = list", "returned list, not a Module"),
        ("import torch\nmodel = torch.nn.ReLU\ntrain_data = list", "no parameter to train"),
        (
            "import torch\nmodel = lambda: torch.nn.LazyLinear(1)\ntrain_data = list",
            "'weight' has no shape yet",
        ),
        (
            "import torch\nmodel = torch.nn.PReLU\ntrain_data = lambda d: 3",
            "has to return a Dataset",
        ),
        (
            "import torch\nmodel = torch.nn.PReLU\ntrain_data = lambda d: open(d / 'x.csv')",
            r"x.csv' \(bad.py, line 3\)",
        ),
    ],
)
def test_a_bad_task_file_is_named(tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(UserError, match=cause):
        Learner(Task(settings := Settings(task="bad.py"), tmp_path), settings, peers=1)
