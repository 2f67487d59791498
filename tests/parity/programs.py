"""Ordinary training programs. Each takes a Run, which hides whether it is on stock or on the ring.

A program calls `run.finish()` itself, so that its loaders and last batches are still alive then.
"""

import collections
import functools
import itertools
import multiprocessing
import os
import random
import resource
import signal
import time
import weakref
import zlib

import numpy as np
import torch
from measure import IDLE_SECONDS, ask
from support import procfs
from support.data import Items, KiB, MiB, as_is, pattern
from support.pinning import pretend_accelerator
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import shmloader

INTERRUPTED_WORKERS = 2
Slices = collections.namedtuple("Slices", "inputs targets scale")


def digest(value):
    """Types, shapes and checksums. No batch is copied for it, which would add to the peak."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        array = value.numpy() if isinstance(value, torch.Tensor) else value
        checksum = zlib.crc32(np.ascontiguousarray(array))
        return type(value).__name__, str(value.dtype), array.shape, checksum
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(digest, value))
    return value


class Run:
    def __init__(self, transport, start_method):
        self._make = DataLoader if transport == "stock" else shmloader.make_loader
        self._start_method = start_method
        self.values = []

    def loader(self, dataset, batch_size=1, num_workers=2, **options):
        options |= {"num_workers": num_workers, "multiprocessing_context": self._start_method}
        return self._make(dataset, batch_size=batch_size, **options)

    def counted_loader(self, make, batches, batch_size, **options):
        return self.loader(Counted(make, batches, batch_size), batch_size, **options)

    def note(self, value):
        self.values.append(digest(value))

    def slow_step(self, batch):
        """Stay away from next() until the workers have loaded all that they will."""
        ask("step")
        self.note(batch)

    def slow_epoch(self, batches):
        for batch in batches:
            self.slow_step(batch)

    def finish(self):
        time.sleep(IDLE_SECONDS)
        ask("idle")


def main(program, transport, start_method):
    multiprocessing.set_forkserver_preload(["torch"])
    torch.manual_seed(0)
    run = Run(transport, start_method)
    program(run)
    return run.values


class Counted(Items):
    """Tells the observer of each batch that a worker loads."""

    def __init__(self, make, batches, batch_size):
        super().__init__(make, batches * batch_size)
        self.batch_size, self.calls = batch_size, 0

    def __getitem__(self, index):
        sample = self.make(index)
        self.calls += 1
        if self.calls % self.batch_size == 0:
            ask("loaded")
            # A worker holds the most just before it frees a batch's samples, which it does from
            # the last one back. That moment is too short for the observer to catch unasked.
            first = sample[0] if isinstance(sample, tuple) else sample
            if isinstance(first, torch.Tensor) and first.nbytes * self.batch_size >= 8 * MiB:
                weakref.finalize(first, ask, "sample")
        return sample


def image(index):
    return torch.full((3, 224, 224), float(index)), index


def augmented_image(index):
    pixels = pattern(index, 3 * 256 * 256 * 4).view(3, 256, 256)
    top, left = random.randrange(32), np.random.randint(32)
    crop = pixels[:, top : top + 224, left : left + 224]
    return (crop.flip(2) if torch.rand(()) < 0.5 else crop) * torch.rand(3, 1, 1), index


def shuffled_images(run):
    loader = run.counted_loader(augmented_image, 12, 16, shuffle=True)
    for _ in range(2):
        run.slow_epoch(loader)
    run.finish()


def long_row(index):
    return pattern(index, 512 * KiB)


def slow_loading(run):
    """The trainer is always waiting, so stock has few batches at any moment.

    A busy host would hold up the trainer or one worker, and each run would then have its own peak.
    So the two workers end their batches together, once the trainer is done with the last two.
    """
    done, together = multiprocessing.Semaphore(2), multiprocessing.Barrier(2)

    def slow_image(index):
        time.sleep(0.004)
        if index % 64 == 63:
            done.acquire()
            together.wait()
        return image(index)

    for batch in run.counted_loader(slow_image, 12, 64, persistent_workers=True):
        run.note(batch)
        done.release()
    run.finish()


def clip(index):
    return torch.randn(20_000 + index * 7919 % 60_000)


def pad(clips):
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    return {"audio": padded, "lengths": [len(row) for row in clips]}


def padding_collate(run):
    loader = run.counted_loader(clip, 24, 16, collate_fn=pad, persistent_workers=True)
    run.slow_epoch(loader)
    run.finish()


class Shards(IterableDataset):
    """The workers' shards differ in length, and each ends with a short batch."""

    def __iter__(self):
        worker = get_worker_info().id
        for index in range(70 + 50 * worker):
            if index % 16 == 0:
                ask("loaded")
            yield {"tokens": torch.randint(50_000, (32_768,)), "name": f"{worker}/{index}"}


def iterable_dataset(run):
    loader = run.loader(Shards(), 16)
    run.slow_epoch(loader)
    run.finish()


def list_of_batches(run):
    loader = run.counted_loader(image, 40, 8)
    batches = list(loader)
    ask("all kept")
    run.note(batches)
    batches = batches[::10]
    run.finish()
    run.note(batches)


def gradient_accumulation(run):
    loader = run.counted_loader(image, 24, 16, persistent_workers=True)
    batches = iter(loader)
    while group := list(itertools.islice(batches, 4)):
        run.slow_step(group)
        del group
    run.finish()


def early_break(run):
    for persistent in (False, True):
        loader = run.counted_loader(image, 40, 16, shuffle=True, persistent_workers=persistent)
        for _ in range(2):
            run.slow_epoch(itertools.islice(loader, 5))
    run.finish()


def numpy_row(index):
    return np.full(16_384, index, np.float32)


def halve_in_place(rows, index):
    row = rows[index]
    row /= 2
    return row


def numpy_batches_reused(run):
    """What the second loader's workers write must stay in those workers."""
    kept = list(run.loader(Items(numpy_row, 64), 8, collate_fn=np.stack))
    rows = [row for batch in kept for row in batch]
    loader = run.loader(Items(functools.partial(halve_in_place, rows), len(rows)), 8)
    for _ in range(3):
        run.note(sum(batch.sum().item() for batch in loader))
    run.note(kept)
    run.finish()


def model_state(model, index):
    return {name: tensor + index for name, tensor in model.state_dict().items()}


def trainer_writes(run):
    """The dataset holds the model, and the trainer changes the model in each way that it can."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train():
        model(torch.randn(8, 256)).pow(3).sum().backward()
        optimizer.step()

    def write_through_data():
        model[0].weight.data.mul_(2)

    def write_through_numpy():
        model[0].bias.detach().numpy()[:] = 7

    dataset = Items(functools.partial(model_state, model), 4)
    loader = run.loader(dataset, 2, num_workers=1, persistent_workers=True)
    run.note(list(loader))
    for write in (train, write_through_data, write_through_numpy):
        write()
        run.note(list(loader))
    run.finish()


def rarely_huge(index):
    return pattern(index, 160 * MiB if index in (10, 21) else 64 * KiB)


def rare_huge_samples(run):
    batches = iter(run.counted_loader(rarely_huge, 400, 1))
    run.slow_epoch(itertools.islice(batches, 22))
    for batch in itertools.islice(batches, 360):
        run.note(batch)
    ask("360 batches later")
    run.finish()


def training_and_validation(run):
    options = {"batch_size": 32, "num_workers": 4, "persistent_workers": True}
    loaders = [run.counted_loader(image, batches, **options) for batches in (16, 12)]
    for loader in loaders * 2:
        run.slow_epoch(loader)
    run.finish()


def default_loaders_in_turn(run):
    """Training, validation and a checkpoint, with new workers for each epoch."""
    training, validation = run.counted_loader(image, 8, 32), run.counted_loader(image, 6, 8)
    for _ in range(2):
        run.slow_epoch(training)
        for batch in validation:
            run.note(batch)
        for batch in training:
            run.note(batch)
        checkpoint = torch.ones(40 * MiB)
        ask("sample")
        del checkpoint
    run.finish()


def epochs_with_no_preload(run):
    """Workers come from the template, under forkserver too."""
    multiprocessing.set_forkserver_preload(["__main__"])
    loader = run.counted_loader(augmented_image, 4, 16, num_workers=1, shuffle=True)
    for _ in range(2):
        run.slow_epoch(loader)
    run.finish()


def named_slices(samples):
    tokens = torch.stack(samples)
    return Slices(tokens[:, :-1], tokens[:, 1:], np.float32(len(samples)))


def batches_of_the_users_class(run):
    run.slow_epoch(map(list, run.counted_loader(long_row, 12, 16, collate_fn=named_slices)))
    run.finish()


def pinned_batches(run):
    pretend_accelerator()
    loader = run.counted_loader(image, 14, 64, pin_memory=True, persistent_workers=True)
    run.slow_epoch(loader)
    run.finish()


def large_tensor_dataset(run):
    rows = 4096
    dataset = TensorDataset(pattern(0, 256 * MiB).view(rows, -1), torch.arange(rows))
    loader = run.loader(dataset, 16, num_workers=1, shuffle=True)
    for epoch in range(2):
        batches = iter(loader)
        run.slow_epoch(itertools.islice(batches, 4))
        ask(f"in epoch {epoch}")
        del batches
    run.finish()


class PackedTable(torch.utils.data.Dataset):
    """Makes a new array each time that it is pickled."""

    def __init__(self):
        self.table = np.arange(24 * MiB, dtype=np.int32).reshape(96, -1)

    def __getstate__(self):
        return {"table": self.table.copy()}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.table[index]


def arrays_from_getstate(run):
    loader = run.loader(PackedTable(), 2, persistent_workers=True)
    run.slow_epoch(loader)
    run.finish()


def features_and_labels(index):
    return torch.full((4096, 1024), float(index)), torch.arange(4096) + index


def kept_labels(run):
    """One tensor of 32 KiB is kept from each epoch, with little address space to spare."""
    loader = run.loader(Items(features_and_labels, 4), None, num_workers=1)
    room = procfs.status("VmSize") * KiB + 700 * MiB
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    kept = []
    for _ in range(24):
        batches = iter(loader)
        for _ in range(len(loader)):
            labels = next(batches)[1]
        kept.append(labels)
        del batches
    # Room for the trainer's own work must be left, too.
    torch.empty(300 * MiB, dtype=torch.uint8)
    run.note(kept)
    run.finish()


def image_or_ctrl_c(index):
    if index == 8 * 32:
        # Once all else is asleep, the trainer is in next(), waiting for this sample.
        ask("step")
        # From another process, as from a terminal. A worker's signal to itself would end it.
        os.waitpid(os.posix_spawnp("sh", ["sh", "-c", "kill -INT 0"], os.environ), 0)
    return image(index)


def five_ctrl_cs(run):
    """A notebook keeps each traceback, and with it the frames of the interrupted next()."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = run.loader(Items(image_or_ctrl_c, 16 * 32), 32, INTERRUPTED_WORKERS)
    interrupts = []
    for _ in range(5):
        try:
            for batch in loader:
                run.note(batch)
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
    run.note(len(interrupts))
    run.finish()


WORDS = [f"word{number}" for number in range(200)]


def document(index):
    return random.choices(WORDS, k=1000)


def repeated_words(run):
    batches = list(run.counted_loader(document, 40, 64, collate_fn=as_is))
    for batch in batches:
        run.note(zlib.crc32(repr(batch).encode()))
    run.finish()


def huge_tasks(run):
    loader = run.counted_loader(int, 8, 65_536, shuffle=True)
    run.slow_epoch(loader)
    run.finish()


def three_small_tensors(index):
    return tuple(pattern(index + part, 3 * KiB) for part in range(3))


def many_small_results(run):
    loader = run.counted_loader(three_small_tensors, 200, 4, num_workers=1, prefetch_factor=64)
    for number, batch in enumerate(loader):
        if number % 50 == 0:
            run.slow_step(batch)
        else:
            run.note(batch)
    run.finish()
