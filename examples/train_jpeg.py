"""Train a small CNN on JPEG files, over the stock transport and over the ring.

The two runs differ in one argument, `transport`. Their losses must be identical at every step.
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

SIDE = 224
Sample = tuple[torch.Tensor, int]


class Photos(Dataset[Sample]):
    """Labelled by subfolder. With a single folder, the label is how far a picture was turned."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.files = files
        folders = [file.relative_to(root).parent.parts[:1] for file in files]
        names = sorted(set(folders))
        self.labels = [names.index(folder) for folder in folders] if len(names) > 1 else None
        self.classes = len(names) if self.labels else 4

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        image = augment(decode(self.files[index]))
        if self.labels:
            label = self.labels[index]
        else:
            label = random.randrange(4)
            image = image.rotate(90 * label)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255), label


def decode(file: Path) -> Image.Image:
    with Image.open(file) as image:
        image.draft("RGB", (SIDE, SIDE))  # Decodes a large photograph at a fraction of its size.
        return image.convert("RGB")


def augment(image: Image.Image) -> Image.Image:
    """A random crop and flip. The DataLoader seeds `random` in each worker."""
    side = min(image.size) * random.uniform(0.6, 0.99)
    left, top = (random.uniform(0, length - side) for length in image.size)
    image = image.resize(
        (SIDE, SIDE), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side)
    )
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


class Trainer:
    def __init__(
        self, photos: Photos, transport: Literal["ring", "stock"], batch_size: int, workers: int
    ) -> None:
        self.transport = transport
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


def compare(stock: Trainer, ring: Trainer, epochs: int) -> bool:
    """Train both, an epoch at a time. Returns whether every loss was the same."""
    print(f"\n{'epoch':<8}{'stock loss':>12}{'ring loss':>12}{'stock img/s':>13}{'ring img/s':>12}")
    for epoch in range(epochs + 1):
        # They take turns to go first, so that a drift in the machine's speed favours neither.
        for trainer in (stock, ring) if epoch % 2 else (ring, stock):
            trainer.train_epoch()
        losses = "".join(f"{statistics.fmean(t.losses[-1]):12.6f}" for t in (stock, ring))
        speeds = f"{stock.speeds[-1]:13.0f}{ring.speeds[-1]:12.0f}"
        print(f"{epoch or 'warm-up':<8}{losses}{speeds}", flush=True)

    print()
    medians = []
    for trainer in (stock, ring):
        timed = trainer.speeds[1:]
        medians.append(statistics.median(timed))
        print(
            f"{shmloader.stats(trainer.loader).transport:<6}{medians[-1]:.0f} images/s "
            f"(median after warm-up; {min(timed):.0f} to {max(timed):.0f})"
        )
    print(f"The ring trains at {medians[1] / medians[0]:.2f}x the speed of stock.")
    if stock.losses != ring.losses:
        print("THE LOSSES DIFFER.")
        return False
    print(f"The losses are identical at all {sum(map(len, ring.losses))} steps.")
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
    """Up to `count` files that decode. Trying them also puts them in the page cache for both."""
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
    parser.add_argument("--epochs", type=positive, default=6, help="timed, after one to warm up")
    parser.add_argument("--batch-size", type=positive, default=64, help="images in a step")
    parser.add_argument("--workers", type=positive, default=2, help="for each loader")
    options = parser.parse_args()
    torch.set_num_threads(max(1, min(4, len(os.sched_getaffinity(0)) - options.workers)))

    with tempfile.TemporaryDirectory() as scratch:
        root = (options.images or Path(scratch)).expanduser()
        if options.images is None:
            print(f"Drawing {options.count} JPEG files.", flush=True)
            draw_jpegs(root, options.count)
        photos = Photos(root, find_jpegs(root, options.count))
        task = f"in {photos.classes} classes" if photos.labels else "to tell which way is up"
        print(f"Training on {len(photos)} images {task}, with {options.workers} workers.")
        stock = Trainer(photos, "stock", options.batch_size, options.workers)
        ring = Trainer(photos, "ring", options.batch_size, options.workers)
        return 0 if compare(stock, ring, options.epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
