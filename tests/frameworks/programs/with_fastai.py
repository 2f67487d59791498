"""fastai, whose loader is no DataLoader and takes no context, but borrows torch's iterator."""

import pytest
import torch
from checks import Regression, assert_carried, installed, run_checks
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.torch_core import TensorImage, set_seed
from support.data import Items

import shmloader


def sample(index):
    features, target, _ = Regression()[index]
    return TensorImage(features), target


class CheckBatches(Callback):
    def before_batch(self):
        assert type(self.x) is TensorImage
        indices = (self.y * 32).long().flatten()
        Regression().check((self.x.as_subclass(torch.Tensor), self.y, indices))


def loss(predictions, targets):
    return torch.nn.functional.mse_loss(predictions.as_subclass(torch.Tensor), targets)


def fit(workers):
    set_seed(0)
    loaders = DataLoaders.from_dsets(Items(sample, 32), Items(sample, 8), bs=4, num_workers=workers)
    model = torch.nn.Linear(Regression.FEATURES, 1)
    learner = Learner(loaders, model, loss_func=loss, cbs=[CheckBatches()])
    learner.fit(2)
    return learner


def fits_as_without_workers():
    expected = fit(0)
    with installed():
        learner = fit(2)
        assert_carried(learner.dls.train, 16, zero_copy=16)
        assert_carried(learner.dls.valid, 4, zero_copy=4)
        with pytest.raises(TypeError, match="DataLoaders"):
            shmloader.stats(learner.dls)
    assert torch.equal(learner.model.weight, expected.model.weight)
    assert not isinstance(learner.dls.train.fake_l.multiprocessing_context, shmloader.RingContext)


if __name__ == "__main__":
    run_checks(fits_as_without_workers)
