import gzip
import struct
import sys
import types
from pathlib import Path

import pytest
import torch

from kasam import data

SHARED = Path(__file__).resolve().parents[2].parent / "shared" / "data" / "mnist"
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    header = struct.pack(f">HBB{array.dim()}I", 0, 8, array.dim(), *array.shape)
    return header + array.to(torch.uint8).numpy().tobytes()


def write_dataset(folder, spell=str, pack=bytes, seed=0):
    generator, splits = torch.Generator().manual_seed(seed), []
    for prefix, count in (("train", 300), ("t10k", 3)):
        images = torch.randint(256, (count, 4, 5), generator=generator, dtype=torch.uint8)
        labels = torch.randint(10, (count,), generator=generator)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            path = folder / spell(f"{prefix}-{name}-ubyte")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(idx(array)))
        splits.append((images, labels))
    return splits


def assert_same(actual, expected):
    torch.testing.assert_close([tuple(split) for split in actual], expected)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        "{}.gz".format,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.replace("-idx", ".idx") + ".gz",
        lambda name: f"{name}/{name.replace('-idx', '.idx')}",
        "MNIST/raw/{}".format,
        "raw/{}.gz".format,
    ],
)
def test_the_usual_layouts_are_read_whether_or_not_the_name_says_packed(tmp_path, spell, pack):
    expected = write_dataset(tmp_path, spell, pack)
    assert_same(data.load("mnist", str(tmp_path)), expected)


def test_each_data_set_comes_from_its_own_folder(tmp_path):
    digits = write_dataset(tmp_path)
    clothes = write_dataset(tmp_path / "FashionMNIST" / "raw", seed=1)
    assert_same(data.load("mnist", tmp_path), digits)
    assert_same(data.load("fashion-mnist", tmp_path), clothes)

    (tmp_path / "FashionMNIST" / "raw" / LABELS).unlink()
    with pytest.raises(FileNotFoundError, match=f"raw has no {LABELS}"):
        data.load("fashion-mnist", tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        (IMAGES, lambda content: content[:-1], "is truncated: shape"),
        (IMAGES, lambda content: content[:9], "is truncated"),
        (IMAGES, lambda content: b"", "is truncated"),
        (IMAGES, lambda content: content + b"\0", "is too long"),
        (IMAGES, lambda content: gzip.compress(content)[:-20], "is truncated or damaged"),
        (IMAGES, lambda content: gzip.compress(content)[:-8] + bytes(8), "is truncated or damaged"),
        (IMAGES, lambda content: b"<html>404</html>", "is not an IDX file"),
        (IMAGES, lambda content: idx(torch.zeros(300)), "should hold images"),
        (IMAGES, lambda content: idx(torch.zeros(300, 5, 5)), "has images of"),
        (LABELS, lambda content: idx(torch.zeros(299)), "should hold a label for each"),
        (LABELS, lambda content: idx(torch.full((300,), 10)), "should hold labels below 10"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, damage, complaint):
    write_dataset(tmp_path)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} {complaint}"):
        data.load("mnist", tmp_path)


def test_a_wrong_name_or_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="got 'cifar'"):
        data.load("cifar", tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        data.load("mnist", tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=f"has no {IMAGES}"):
        data.load("mnist", tmp_path)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Stands in for `torchvision.datasets`, so that no test can reach the network."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    mock = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torchvision", types.SimpleNamespace(datasets=mock))
    return mock


def test_without_a_folder_it_downloads_once(tmp_path, datasets):
    downloads = []

    def download_fashion(root, download):
        assert download and root == tmp_path / "kasam"
        downloads.append(write_dataset(root / "FashionMNIST" / "raw"))

    datasets.FashionMNIST = download_fashion
    assert_same(data.load("fashion-mnist"), downloads[0])
    assert_same(data.load("fashion-mnist"), downloads[0])
    assert len(downloads) == 1


def test_a_download_that_cannot_happen_says_why(datasets, monkeypatch):
    def offline(root, download):
        raise RuntimeError("no route")

    datasets.MNIST = offline
    with pytest.raises(OSError, match=r"could not download MNIST.*no route"):
        data.load("mnist")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="pip install torchvision"):
        data.load("mnist")


@pytest.mark.skipif(not SHARED.is_dir(), reason="MNIST is not in ../shared")
def test_the_real_mnist():
    train, test = data.load("mnist", SHARED)
    assert (train.images.shape, test.images.shape) == ((60000, 28, 28), (10000, 28, 28))
    assert train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert train.images.numpy().mean() / 255 == pytest.approx(0.1307, abs=1e-4)
