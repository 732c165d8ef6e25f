"""The run of tests.support.training as a NeMo model. Importing it imports NeMo."""

import logging
import re

import torch
from nemo.core import ModelPT
from nemo.utils.exp_manager import exp_manager
from omegaconf import OmegaConf

from megasamplers import MegatronPretrainingRandomSampler, ResumableLoader
from megasamplers.integrations.nemo import SamplerDataMixin
from tests.support import training

# Not through NeMo's own setLevel, which also silences the handlers that pytest has lent it, and so caplog.
logging.getLogger("nemo_logger").setLevel(logging.ERROR)

OPTIM = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "sched": {"name": "CosineAnnealing"}}
SIZES = {"micro_batch_size": 2, "global_batch_size": 8}


class Model(SamplerDataMixin, ModelPT):
    loss, on_validation_start = training.Model.loss, training.Model.on_validation_start

    def __init__(self, cfg, trainer=None):
        super().__init__(OmegaConf.create({"optim": OPTIM, **cfg}), trainer)
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.seen, self.rates, self.epochs, self.validations, self.evaluated = {}, {}, {}, [], []

    def build_dataset(self, config, split):
        return training.Rows(config.get("size", 22) if split == "train" else 5)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.evaluated += batch["index"][~batch["is_padding"]].tolist()

    test_step = validation_step

    @classmethod
    def list_available_models(cls):
        return []


class HandWritten(ModelPT):
    """As models were written for NVIDIA's samplers. It reads its count from the checkpoint's name."""

    loss, on_validation_start = training.Model.loss, training.Model.on_validation_start
    training_step, list_available_models, setup_validation_data = Model.training_step, None, lambda *_: None

    def __init__(self, cfg, trainer=None):
        super().__init__(OmegaConf.create({"optim": OPTIM, **cfg}), trainer)
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.seen, self.rates, self.epochs, self.validations = {}, {}, {}, []

    def setup_training_data(self, config):
        found = re.search(r"consumed_samples=(\d+)", str(self._trainer.ckpt_path))
        rows, count = training.Rows(100), int(found[1]) if found else 0
        sampler = MegatronPretrainingRandomSampler(len(rows), count, 2, None, None, global_batch_size=8)
        loader = ResumableLoader if config.get("ours") else torch.utils.data.DataLoader
        self._train_dl = loader(rows, batch_sampler=sampler, num_workers=config.num_workers)


class Crash(training.pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise InterruptedError


def trainer_for(callbacks=(), accumulate=4, **options):
    return training.Case({"max_epochs": 3}, accumulate=accumulate, validates=True).make_trainer([*callbacks], **options)


def fit(cfg, folder=None, crash_after=None, checkpoint=None, model=None, **options):
    """With a folder, exp_manager saves there at every step, and resumes from there."""
    trainer = trainer_for([Crash(crash_after)], **options)
    if folder:
        saving = {"monitor": "step", "mode": "max", "every_n_train_steps": 1, "every_n_epochs": 0, "save_top_k": -1}
        saving |= {"filename": "{step}-{consumed_samples}", "save_nemo_on_train_end": False}
        resuming = {"resume_if_exists": True, "resume_ignore_no_checkpoint": True, "create_tensorboard_logger": False}
        where = {"explicit_log_dir": str(folder), "seconds_to_sleep": 0}
        exp_manager(trainer, {"checkpoint_callback_params": saving, **where, **resuming})
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # In place of the five seconds that the other ranks would give the first.
    model = (model or Model)(cfg, trainer)
    try:
        trainer.fit(model, ckpt_path=checkpoint)
    except InterruptedError:
        assert crash_after is not None
    return training.result_of(model, trainer)
