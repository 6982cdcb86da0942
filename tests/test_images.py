"""The task `images`: photos as they come, the models, and `predict`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

from peer.errors import UserError
from peer.settings import parse_settings
from peer.tasks.image_files import square_of
from peer.tasks.image_model import ImagesSchema, network
from peer.tasks.images import Images
from tests.helpers import result_of, rwpeer

EXAMPLE = Path(__file__).parents[1] / "examples" / "photos" / "run.toml"
COLOURS = {"Red": (200, 30, 30), "green": (30, 200, 30), "=blue": (30, 30, 200)}
UPRIGHT = Image.fromarray(np.repeat(np.uint8([[40] * 96, [255] * 96]), 32, 0))  # dark above


def write_photos(root, colours, count=12):
    chance = np.random.default_rng(0)
    for name in colours:
        (root / name / "more").mkdir(parents=True)
        for index in range(count):
            pixels = COLOURS[name] + chance.integers(-30, 30, (20 + index, 40, 3))
            file = ["{}.JPG", "{}.png", "more/{}.webp"][index % 3].format(index)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / file)
    return root


def images(data, **settings):
    values = {"task": "images", "data": "-", "weights": "none", "model": "squeezenet1_1"}
    return Images(data, parse_settings(values | settings), data)


def sideways():
    (exif := Image.Exif())[0x0112] = 6
    return UPRIGHT.rotate(90, expand=True), {"exif": exif}


def see_through():
    black = Image.new("L", UPRIGHT.size)
    return Image.merge("LA", [black, UPRIGHT.point(lambda value: 255 - value)]), {}


@pytest.mark.parametrize(
    ("suffix", "image", "options"),
    [
        ("jpg", *sideways()),
        ("png", *see_through()),
        ("jpg", UPRIGHT.convert("CMYK"), {}),
        ("jpg", UPRIGHT.resize((3000, 2000)), {}),
        ("gif", UPRIGHT.convert("P"), {}),
        ("png", Image.fromarray(np.array(UPRIGHT).astype(np.uint16) * 257), {}),
        ("tif", UPRIGHT, {}),
    ],
)
def test_every_mode_size_and_orientation_gives_the_same_square(tmp_path, suffix, image, options):
    image.save(file := tmp_path / f"photo.{suffix}", **options)
    square = square_of(str(file), 16).int()
    assert square.shape == (16, 16, 3)
    assert (square[:6] - 40).abs().max() < 8 and (square[10:] - 255).abs().max() < 8


def test_stray_and_damaged_files_are_left_out_and_counted(tmp_path):
    write_photos(tmp_path, ["Red", "green"])
    for stray in ("Red/Thumbs.db", "Red/._0.JPG", "Red/phone.HEIC", "Red/empty.jpg", "notes.txt"):
        (tmp_path / stray).write_text("")
    write_photos(tmp_path / "__MACOSX", ["Red"]), (tmp_path / "nothing yet").mkdir()
    (cut := tmp_path / "Red/1.png").write_bytes(cut.read_bytes()[:200])
    own = images(tmp_path, image_size=14)
    assert json.loads(own.describe())["classes"] == ["green", "Red"]
    assert own.remark.startswith("2 image files cannot be read")
    assert [own.train[i][0].shape for i in range(len(own.train))] == [(16, 16, 3)] * 24


def test_a_class_has_one_number_on_all_hosts_and_a_new_one_is_named(tmp_path):
    one = images(write_photos(tmp_path / "one", ["Red", "green"], 1))
    write_photos(tmp_path / "two", ["Red"], 1).joinpath("Red").rename(tmp_path / "two/RED ")
    two, late = images(tmp_path / "two"), images(write_photos(tmp_path / "late", ["=blue"], 1))
    schema = one.schema(one.pool([one.describe(), two.describe()]))
    for host in (one, two):
        batch = torch.utils.data.default_collate([host.train[0]])
        assert host.functions(schema).prepare(batch, False)[1].tolist() == [1]
    assert "the class '=blue'" in late.mismatch(schema)


def test_train_and_test_folders_are_no_classes_and_loose_images_are_refused(tmp_path):
    (
        write_photos(tmp_path / "Train", ["Red", "green"], 3),
        write_photos(tmp_path / "val", ["Red"], 2),
    )
    (tmp_path / "annotations").mkdir()
    assert (len(images(tmp_path).train), len(images(tmp_path).test)) == (6, 2)
    with pytest.raises(UserError, match="no readable image in a class folder"):
        images(tmp_path / "val/Red")
    with pytest.raises(UserError, match="Did you mean 'resnet18'"):
        images(tmp_path, model="ResNet-18")


@pytest.mark.parametrize("model", ["squeezenet1_1", "googlenet", "mobilenet_v3_small"])
def test_each_kind_of_head_is_replaced(model):
    net = network(ImagesSchema(classes=[*"abc"], model=model, image_size=32))
    assert net.train()(torch.rand(2, 3, 32, 32)).shape == (2, 3)


def test_the_example_fine_tunes_a_frozen_backbone_and_labels_new_photos(tmp_path, monkeypatch):
    torch.manual_seed(0)
    backbone = torchvision.models.resnet18().state_dict()
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(backbone, cache / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    flags = ["--data", write_photos(tmp_path / "photos", COLOURS), "--image-size", 16, "--freeze"]
    flags += ["--updates", 24, "--peers", 2, "--codec", "none"]
    rwpeer("run", EXAMPLE, *flags, "--out", out := tmp_path / "out")
    result, exported = result_of(out), safetensors.torch.load_file(out / "model.safetensors")
    assert result["bytes_sent"] == result["hops"] * (4 * 3 * 513 + 8 * 20)  # and 20 counters
    assert {name for name in backbone if not exported[name].equal(backbone[name])} == {
        "fc.weight",
        "fc.bias",
    }
    rwpeer("export", out / "peers/peer-1", "--out", model := tmp_path / "model")
    assert model.read_bytes() == (out / "model.safetensors").read_bytes()

    (write_photos(tmp_path / "new", COLOURS, 2) / "bad.jpg").write_text("")
    done = rwpeer("predict", model, tmp_path / "new", status=2)
    assert "bad.jpg cannot be read" in done.stderr
    labels = [row["class"] for row in csv.DictReader(done.stdout.splitlines())]
    assert labels == ["'=blue"] * 2 + ["Red"] * 2 + ["green"] * 2


def test_weights_from_a_file_have_to_be_the_models(tmp_path):
    schema = ImagesSchema(classes=[*"ab"], model="squeezenet1_1", image_size=32)
    entries = torchvision.models.squeezenet1_1().state_dict()
    safetensors.torch.save_file(entries, file := tmp_path / "net.safetensors")
    assert network(schema, file).features[0].weight.equal(entries["features.0.weight"])
    with pytest.raises(UserError, match=r"it lacks 'conv1\.weight'"):
        network(schema.model_copy(update={"model": "resnet18"}), file)
