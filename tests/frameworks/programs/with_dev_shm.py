"""The parts of MONAI and datasets that use /dev/shm themselves, whatever the transport."""

import os

import datasets
from checks import assert_carried, installed, run_checks
from monai.data import ThreadDataLoader
from support.data import Items

import shmloader


def install_leaves_monais_thread_workers_alone():
    with installed():
        dataset = Items(lambda index: (index, os.getpid()), 4)
        loader = ThreadDataLoader(dataset, use_thread_workers=True, num_workers=1)
        assert [(int(i), int(pid)) for i, pid in loader] == [(i, os.getpid()) for i in range(4)]
        assert not isinstance(loader.multiprocessing_context, shmloader.RingContext)
        assert shmloader.stats(loader).transport == "stock"


def set_epoch_reaches_persistent_workers():
    def epochs(transport):
        table = datasets.Dataset.from_dict({"row": range(32)})
        stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
        loader = shmloader.make_loader(
            stream, 4, num_workers=1, persistent_workers=True, transport=transport
        )
        orders = []
        for epoch in range(2):
            stream.set_epoch(epoch)
            orders.append([row for batch in loader for row in batch["row"].tolist()])
        return loader, orders

    loader, orders = epochs("ring")
    assert orders == epochs("stock")[1]
    assert orders[0] != orders[1]
    assert_carried(loader, 16)


if __name__ == "__main__":
    run_checks(install_leaves_monais_thread_workers_alone, set_epoch_reaches_persistent_workers)
