"""A small Lightning run that records all that a resume has to reproduce. Importing it imports Lightning."""

import copy
import functools
import importlib
from dataclasses import dataclass, field
from dataclasses import replace as replace
from itertools import chain

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from megasamplers import build_dataloader, build_sampler
from megasamplers.integrations.lightning import SamplerCheckpoint

# Every Trainer would read the metadata of all installed packages, which is a fifth of these tests' time.
registry = importlib.import_module("lightning.fabric.utilities.registry")
registry.entry_points = functools.cache(registry.entry_points)

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Rows(torch.utils.data.Dataset):
    def __init__(self, size):
        self.lengths = [1 + index % 5 for index in range(size)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        x = torch.tensor([index % 7 - 3, index % 3, 1], dtype=torch.float64) / 3
        return {"index": index, "x": x, "y": torch.tensor(index % 5 / 5, dtype=torch.float64)}


class ForkedRanks(LightningEnvironment):
    """Tells Lightning about the processes of `run_ranks`, so that it starts none."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_these_ranks():
    """The Trainer's arguments for this process and its peers."""
    strategy = DDPStrategy(cluster_environment=ForkedRanks()) if ranks() > 1 else "auto"
    return {"accelerator": "cpu", "devices": ranks(), "strategy": strategy, "use_distributed_sampler": False}


@dataclass
class Case:
    """Batches in `trainer` and `accumulate` are for one process, and are divided among however many there are."""

    trainer: dict = field(default_factory=lambda: {"max_epochs": 2})
    sampler: dict = field(default_factory=dict)
    size: int = 22
    accumulate: int = 4
    style: str = "batch"  # Or "manual", "iterator" (a step in each call) or "iterator_of_one" (a batch in each).
    validates: bool = False
    data_module: bool = False
    loader: object = None  # Makes one from the dataset and the sampler, in place of build_dataloader.

    @property
    def config(self):
        return {"name": "shuffled", "micro_batch_size": 2, "global_batch_size": 8} | self.sampler

    def sampler_over(self, rows):
        return build_sampler(self.config, rows)

    def make_loader(self):
        rows = Rows(self.size)
        return self.loader(rows, self.sampler_over(rows)) if self.loader else build_dataloader(rows, self.config)

    def make_trainer(self, callbacks, **overrides):
        options = {"accumulate_grad_batches": max(self.accumulate // ranks(), 1), "num_sanity_val_steps": 0}
        for name, value in self.trainer.items():
            in_batches = name in ("limit_train_batches", "val_check_interval") and isinstance(value, int)
            options[name] = value // ranks() if in_batches else value
        options["limit_val_batches"] = 1.0 if self.validates else 0
        return pl.Trainer(callbacks=callbacks, **QUIET | on_these_ranks() | options | overrides)

    def make_model(self):
        styles = {"batch": Model, "manual": Manual, "iterator": Iterating, "iterator_of_one": IteratingByOne}
        return styles[self.style](self)


class Model(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.weight = case, torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.seen, self.rates, self.epochs, self.validations = {}, {}, {}, []

    def loss(self, batch):
        batch, step = batch[0] if isinstance(batch, list) else batch, self.global_step + 1
        self.seen.setdefault(step, []).extend(batch["index"].tolist())
        self.rates[step], self.epochs[step] = self.trainer.optimizers[0].param_groups[0]["lr"], self.current_epoch
        return (batch["x"] @ self.weight - batch["y"]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0, batch_size=1)

    def on_validation_start(self):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.SGD([self.weight], 0.1, momentum=0.9), torch.optim.lr_scheduler
        schedulers = [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": kinds.ExponentialLR(optimizer, 0.7), "interval": "epoch"},
        ]
        if self.case.validates and self.automatic_optimization:
            plateau = kinds.ReduceLROnPlateau(optimizer, patience=0)
            schedulers.append({"scheduler": plateau, "monitor": "flat", "strict": False})
        return [optimizer], schedulers

    def train_dataloader(self):
        return self.case.make_loader()

    def val_dataloader(self):
        return build_dataloader(Rows(3), {"name": "evaluation", "micro_batch_size": 2})

    def micro_batches(self):
        sampler = self.trainer.train_dataloader.batch_sampler
        return sampler.global_batch_size // sampler.micro_batch_times_data_parallel_size


class Manual(Model):
    def __init__(self, case):
        super().__init__(case)
        self.automatic_optimization = False

    def on_train_batch_start(self, batch, batch_idx):
        self.accumulate = self.micro_batches()

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / self.accumulate)
        if (batch_idx + 1) % self.accumulate == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Iterating(Model):
    def training_step(self, dataloader_iter):
        return torch.stack([self.loss(next(dataloader_iter)[0]) for _ in range(self.micro_batches())]).mean()


class IteratingByOne(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Data(pl.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def train_dataloader(self):
        return self.case.make_loader()


class SaveEverywhere(pl.Callback):
    """Saves in every hook of a run. It comes before SamplerCheckpoint, which is the harder order."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, hook):
        path = f"{self.folder}/{len(self.saved)}-{hook}-{trainer.global_step}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append(Checkpoint(path, hook, trainer.global_step, len(trainer.lightning_module.validations)))

    def on_train_epoch_start(self, trainer, *_):
        self.save(trainer, "epoch_start")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch_end")

    def on_validation_end(self, trainer, *_):
        self.save(trainer, "validation_end")

    def on_train_epoch_end(self, trainer, *_):
        self.save(trainer, "epoch_end")


@dataclass
class Checkpoint:
    path: str
    hook: str
    step: int
    validations: int


@dataclass
class Result:
    seen: dict
    rates: dict
    epochs: dict
    validations: list
    weight: list
    steps: int
    checkpoints: list

    def stream(self):
        return list(chain.from_iterable(self.seen.values()))


def result_of(model, trainer, checkpoints=()):
    everyone = [model.seen]
    if ranks() > 1:
        everyone = [None] * ranks()
        dist.all_gather_object(everyone, model.seen)
    seen = {step: sorted(chain.from_iterable(each[step] for each in everyone)) for step in model.seen}
    facts = model.rates, model.epochs, model.validations, model.weight.tolist(), trainer.global_step
    return Result(seen, *copy.deepcopy(facts), list(checkpoints))


def fit(case, folder=None, checkpoint=None, callbacks=(), explicit=True, **overrides):
    saver, model = SaveEverywhere(folder), case.make_model()
    trainer = case.make_trainer([*[saver] * bool(folder), *[SamplerCheckpoint()] * explicit, *callbacks], **overrides)
    data = {"datamodule": Data(case), "val_dataloaders": None} if case.data_module else {}
    trainer.fit(model, ckpt_path=checkpoint, **data)
    return result_of(model, trainer, saver.saved)


def check_same(unbroken, resumed, step, note=""):
    """A run that was resumed after `step` is the rest of the unbroken one."""
    for name in ("seen", "epochs", "rates"):
        rest = {later: value for later, value in getattr(unbroken, name).items() if later > step}
        assert getattr(resumed, name) == rest, f"{note}: {name} is {getattr(resumed, name)}, and should be {rest}"
    assert resumed.steps == unbroken.steps, note
    assert max(abs(a - b) for a, b in zip(resumed.weight, unbroken.weight, strict=True)) < 1e-9, note


def check_resumes(case, unbroken, checkpoints):
    assert checkpoints, "There is no checkpoint to resume from."
    for checkpoint in checkpoints:
        resumed = fit(case, checkpoint=checkpoint.path)
        check_same(unbroken, resumed, checkpoint.step, checkpoint.path)
        if checkpoint.step < case.trainer.get("max_steps", 10**9):  # Or else Lightning doesn't even start.
            rest = unbroken.validations[checkpoint.validations :]
            assert resumed.validations == rest, f"{checkpoint.path}: validated at {resumed.validations}, not {rest}"
