"""Train a small CNN on JPEG files: on stock, on the ring, and on the ring with a cache.

The runs differ only in `transport`, and in whether a SharedCache stands in for `decode`. Their
losses must be identical at every step.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

import shmloader

DECODED_SIDE, SIDE = 256, 224
Sample = tuple[torch.Tensor, int]


class Photos(Dataset[Sample]):
    """Labelled by subfolder. With a single folder, the label is how far a picture was turned."""

    def __init__(self, root: Path, files: list[Path], cache: str | None = None) -> None:
        self.files = files
        self.decode = shmloader.SharedCache(decode, cache) if cache is not None else decode
        folders = [file.relative_to(root).parent.parts[:1] for file in files]
        names = sorted(set(folders))
        self.labels = [names.index(folder) for folder in folders] if len(names) > 1 else None
        self.classes = len(names) if self.labels else 4

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        image = augment(self.decode(self.files[index]))
        if self.labels:
            label = self.labels[index]
        else:
            label = random.randrange(4)
            image = image.rotate(90 * label)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255), label


def decode(file: Path) -> Image.Image:
    """All that is the same in every epoch: decoding, and resizing the shorter side."""
    with Image.open(file) as image:
        image.draft("RGB", (DECODED_SIDE,) * 2)  # Decodes a large photograph at a smaller size.
        scale = min(DECODED_SIDE / min(image.size), 1)
        size = round(image.width * scale), round(image.height * scale)
        return image.convert("RGB").resize(size, Image.Resampling.BILINEAR)


def augment(image: Image.Image) -> Image.Image:
    """A random crop and flip. The DataLoader seeds `random` in each worker."""
    # A picture that is too small is padded with black.
    left, top = (random.randint(*sorted((0, length - SIDE))) for length in image.size)
    image = image.crop((left, top, left + SIDE, top + SIDE))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


class Trainer:
    def __init__(
        self, photos: Photos, transport: Literal["ring", "stock"], batch_size: int, workers: int
    ) -> None:
        self.loader = shmloader.make_loader(
            photos,
            batch_size=batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=True,
            generator=torch.Generator().manual_seed(0),
            transport=transport,
        )
        torch.manual_seed(0)
        self.model = nn.Sequential(
            *(nn.Conv2d(3, 8, 8, stride=8), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, photos.classes)),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.losses: list[list[float]] = []  # By epoch, then by step.
        self.speeds: list[float] = []  # Images a second, by epoch.

    def train_epoch(self) -> None:
        losses, seen, start = [], 0, time.perf_counter()
        for images, labels in self.loader:
            loss = nn.functional.cross_entropy(self.model(images), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
            seen += len(labels)
        self.speeds.append(seen / (time.perf_counter() - start))
        self.losses.append(losses)


def compare(trainers: dict[str, Trainer], epochs: int) -> bool:
    """Train them all, an epoch at a time. Returns whether every loss was the same."""
    heads = [f"{name} {what}" for what in ("loss", "img/s") for name in trainers]
    print(f"\n{'epoch':<8}" + "".join(f"{head:>13}" for head in heads))
    runs = list(trainers.values())
    for epoch in range(epochs + 1):
        # They take turns to go first, so that a drift in the machine's speed favours none.
        for trainer in runs[:: 1 if epoch % 2 else -1]:
            trainer.train_epoch()
        losses = "".join(f"{statistics.fmean(it.losses[-1]):13.6f}" for it in runs)
        speeds = "".join(f"{it.speeds[-1]:13.0f}" for it in runs)
        print(f"{epoch or 'first':<8}{losses}{speeds}", flush=True)

    print("\nAfter the first epoch, which fills the cache:")
    stock = statistics.median(runs[0].speeds[1:])
    for name, trainer in trainers.items():
        timed = trainer.speeds[1:]
        label = shmloader.stats(trainer.loader).transport + " + cache" * (name == "cache")
        print(
            f"{label:<13}{statistics.median(timed):5.0f} images/s "
            f"({min(timed):.0f} to {max(timed):.0f}), {statistics.median(timed) / stock:.2f}x stock"
        )
    if any(it.losses != runs[0].losses for it in runs):
        print("THE LOSSES DIFFER.")
        return False
    print(f"The losses are identical at all {sum(map(len, runs[0].losses))} steps.")
    return True


def draw_jpegs(root: Path, count: int) -> None:
    """Four kinds of pattern in random colours and sizes, under the grain of a photograph."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 40, (375, 500, 3), np.uint8)
    for number in range(count):
        period = rng.uniform(30, 70)
        rows = np.sin(np.arange(375)[:, None] * 2 * np.pi / period) > 0
        columns = np.sin(np.arange(500)[None, :] * 2 * np.pi / period) > 0
        patterns = {
            "rows": rows,
            "columns": columns,
            "checks": rows ^ columns,
            "dots": rows & columns,
        }
        name = list(patterns)[number % len(patterns)]
        dark, light = rng.integers(0, 90, 3, np.uint8), rng.integers(120, 216, 3, np.uint8)
        pixels = np.where(patterns[name][..., None], light, dark) + grain
        (root / name).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / name / f"{number}.jpg", quality=85)


def find_jpegs(root: Path, count: int) -> list[Path]:
    """Up to `count` files that decode. Trying them also puts them in the page cache for all."""
    if not root.is_dir():
        sys.exit(f"{root} is not a folder.")
    found = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.lower().endswith((".jpg", ".jpeg"))
    )
    if not found:
        sys.exit(f"{root} has no .jpg or .jpeg files.")
    random.Random(0).shuffle(found)
    usable: list[Path] = []
    for file in found:
        if len(usable) == count:
            break
        try:
            decode(file)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"Skipping {file}: {error}", file=sys.stderr)
        else:
            usable.append(file)
    if not usable:
        sys.exit(f"None of the JPEG files in {root} can be read.")
    return usable


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {value}")
    return value


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--images", type=Path, metavar="FOLDER", help="your own files, flat or a subfolder a class"
    )
    parser.add_argument("--count", type=positive, default=640, help="most images to use")
    parser.add_argument("--epochs", type=positive, default=6, help="timed, after the first")
    parser.add_argument("--batch-size", type=positive, default=64, help="images in a step")
    parser.add_argument("--workers", type=positive, default=2, help="for each loader")
    parser.add_argument("--cache", default="2GiB", metavar="SIZE", help="the cache's max_bytes")
    options = parser.parse_args()
    torch.set_num_threads(max(1, min(4, len(os.sched_getaffinity(0)) - options.workers)))

    with tempfile.TemporaryDirectory() as scratch:
        root = (options.images or Path(scratch)).expanduser()
        if options.images is None:
            print(f"Drawing {options.count} JPEG files.", flush=True)
            draw_jpegs(root, options.count)
        files = find_jpegs(root, options.count)
        try:
            photos, cached = Photos(root, files), Photos(root, files, options.cache)
        except ValueError as error:
            parser.error(f"--cache: {error}")
        task = f"in {photos.classes} classes" if photos.labels else "to tell which way is up"
        print(f"Training on {len(photos)} images {task}, with {options.workers} workers.")
        settings = options.batch_size, options.workers
        trainers = {
            "stock": Trainer(photos, "stock", *settings),
            "ring": Trainer(photos, "ring", *settings),
            "cache": Trainer(cached, "ring", *settings),
        }
        are_identical = compare(trainers, options.epochs)
        if isinstance(cached.decode, shmloader.SharedCache):
            hits, misses, items, size = cached.decode.cache_info()
            print(
                f"The cache holds {items} images in {size >> 20} MiB: {hits} hits, {misses} misses."
            )
        return 0 if are_identical else 1


if __name__ == "__main__":
    sys.exit(main())
