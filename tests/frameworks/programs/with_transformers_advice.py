"""Under Hugging Face's Trainer, the verdict uses the names of TrainingArguments."""

import torch
import transformers
from checks import installed, run_checks
from support.data import Items
from torch.utils.data import DataLoader

from shmloader._stats.counters import Counters


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


class OwnLoader(transformers.TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        list(loader := DataLoader(range(4)))
        self.loader = loader


def prefix_for(loader):
    return Counters.of(loader).history.record().prefix


def only_the_trainers_loader_gets_its_names():
    dataset = Items(lambda index: {"x": torch.ones(1)}, 16)
    for workers in (0, 1):
        arguments = transformers.TrainingArguments(
            "output",
            use_cpu=True,
            num_train_epochs=1,
            dataloader_num_workers=workers,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset)
        trainer.add_callback(callback := OwnLoader())
        with installed():
            trainer.train()
            list(outside := DataLoader(dataset))
        prefix = prefix_for(trainer.callback_handler.train_dataloader.base_dataloader)
        for name in ("num_workers", "prefetch_factor", "persistent_workers"):
            assert hasattr(arguments, prefix + name), prefix + name
        assert prefix_for(callback.loader) == prefix_for(outside) == ""


if __name__ == "__main__":
    run_checks(only_the_trainers_loader_gets_its_names)
