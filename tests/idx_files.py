"""Small data sets in MNIST's format."""

import struct

import torch


def write_stripes(folder, side=28):
    """Noise, with the row of each image's label lit."""
    for prefix, count in (("train", 300), ("t10k", 50)):
        labels = torch.randint(10, (count,))
        images = torch.randint(64, (count, side, side))
        images[torch.arange(count), labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.dim()}I", 0, 8, array.dim(), *array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.byte().numpy().tobytes())
