"""WebDataset, on shards that it writes to the working directory."""

import numpy as np
import torch
import webdataset
from checks import assert_carried, installed, run_checks
from support.data import Patterns

import shmloader

DATASET = Patterns(32)


def write_shards():
    with webdataset.ShardWriter("shard-%d.tar", maxcount=8, verbose=0) as shards:
        for index in range(len(DATASET)):
            shards.write({"__key__": f"{index:02}", "npy": DATASET[index][0].numpy(), "cls": index})


def samples():
    shards = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False)
    return shards.decode().to_tuple("npy", "cls")


def compare(loader, batches):
    seen = [i for batch in loader for i in DATASET.check([torch.as_tensor(f) for f in batch])]
    assert sorted(seen) == list(range(32))
    assert_carried(loader, batches)


def with_make_loader():
    compare(shmloader.make_loader(samples(), 4, num_workers=2), 8)


def web_loader_that_rebatches():
    loader = webdataset.WebLoader(
        samples().batched(4),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=shmloader.RingContext(),
    )
    # The shuffle buffer keeps a view of every batch until the end.
    compare(loader.unbatched().shuffle(32, initial=32).batched(8), 8)


def numpy_batches_with_install():
    with installed():
        loader = webdataset.WebLoader(
            samples().batched(4), batch_size=None, num_workers=2, collate_fn=tuple
        )
        compare(loader, 8)
        rows, _ = next(iter(loader))
        assert type(rows) is np.ndarray and rows.flags.writeable


def restarts_between_and_within_epochs():
    def run(kills, **options):
        shards = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=4, detshuffle=True, seed=1)
        dataset = shards.compose(webdataset.detshuffle(8, 8)).decode().to_tuple("cls")
        loader = shmloader.make_loader(
            dataset, None, num_workers=2, persistent_workers=True, **options
        )
        for epoch in range(4):
            for number, sample in enumerate(loader):
                yield sample
                if kills and (epoch, number) == (1, 9):
                    loader._iterator._workers[0].kill()
            if kills and epoch == 2:
                loader._iterator._workers[1].kill()

    expected = list(run(False))
    assert expected[:32] != expected[32:64] and list(run(True, max_restarts=1)) == expected


if __name__ == "__main__":
    write_shards()
    run_checks(
        with_make_loader,
        web_loader_that_rebatches,
        numpy_batches_with_install,
        restarts_between_and_within_epochs,
    )
