"""Albumentations and MONAI keep generators of their own, which a seed must reach."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask the internet for its newest version.

import albumentations
import monai.transforms
import numpy as np
import torch
from checks import run_checks
from support.data import assert_same

import shmloader


class Pictures:
    def __init__(self):
        self.picture = np.arange(32 * 32 * 3, dtype=np.uint8).reshape(32, 32, 3)
        flip_or_noise = [albumentations.HorizontalFlip(), albumentations.GaussNoise()]
        self.first = albumentations.Compose(
            [albumentations.RandomCrop(16, 16), albumentations.OneOf(flip_or_noise, p=1)]
        )
        self.second = monai.transforms.Compose(
            [
                monai.transforms.RandGaussianNoise(prob=0.9),
                monai.transforms.OneOf([monai.transforms.RandRotate90(1), torch.neg]),
            ]
        )
        self.alone = monai.transforms.RandShiftIntensity(5, prob=1)  # With its class's generator.

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = self.first(image=self.picture)["image"]
        tensor = self.alone(self.second(torch.ones(1, 4, 4)))
        return image, tensor.as_subclass(torch.Tensor).clone()


def two_epochs(**options):
    loader = shmloader.make_loader(Pictures(), 4, shuffle=True, seed=0, **options)
    return [batch for _ in range(2) for batch in loader]


def the_same_on_any_workers():
    expected = two_epochs()
    for field in range(2):
        distinct = {row.numpy().tobytes() for batch in expected for row in batch[field]}
        assert len(distinct) > 20
    assert_same(two_epochs(num_workers=3), expected)
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True}
    assert_same(two_epochs(num_workers=1, **spawned), expected)


if __name__ == "__main__":
    run_checks(the_same_on_any_workers)
