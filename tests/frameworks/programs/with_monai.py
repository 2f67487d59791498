"""MONAI's loaders, and its MetaTensor, a tensor subclass with a reducer of its own."""

import torch
from checks import assert_carried, installed, run_checks
from monai import data, transforms
from support.data import assert_same

import shmloader


def volume(index):
    voxels = torch.rand(1, 32, 32, 32, generator=torch.Generator().manual_seed(index))
    affine = torch.diag(torch.tensor([index + 1.0, 1, 1, 1]))
    return {"image": data.MetaTensor(voxels, affine, meta={"case": f"c{index}"}), "label": index}


FLIP = transforms.Flipd("image", spatial_axis=0)
DATASET = data.Dataset([volume(index) for index in range(16)], FLIP)


def compare(loader):
    for got, expected in zip(loader, data.DataLoader(DATASET, batch_size=4), strict=True):
        assert_same(got, expected)
        assert got["image"].is_batch
        assert_same(got["image"].meta, expected["image"].meta)
        # Undoing a transform needs the record that it left on the tensor.
        for sample in data.decollate_batch(got):
            assert_same(FLIP.inverse(sample)["image"], volume(sample["label"])["image"])
    assert_carried(loader, 4, zero_copy=4)


def with_a_context():
    context = shmloader.RingContext()
    compare(data.DataLoader(DATASET, batch_size=4, num_workers=2, multiprocessing_context=context))


def with_install():
    with installed():
        compare(data.DataLoader(DATASET, batch_size=4, num_workers=2))


def read_from_a_thread():
    with installed():
        compare(data.ThreadDataLoader(DATASET, batch_size=4, num_workers=2))


if __name__ == "__main__":
    run_checks(with_a_context, with_install, read_from_a_thread)
