"""Fine-tunes a shrunk distilgpt2 on real text, and records what reaches it. Importing it imports transformers."""

import os
import signal
from dataclasses import dataclass

import datasets
import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from megasamplers.integrations.transformers import SamplerTrainerMixin
from tests.support.peers import ROOT
from tests.support.processes import run_ranks

transformers.logging.set_verbosity_error()
datasets.disable_progress_bars()
torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch. Pay once, before the forks.

MODEL = "distilbert/distilgpt2"
TOKENIZER, CONFIG = AutoTokenizer.from_pretrained(MODEL), AutoConfig.from_pretrained(MODEL)
LINES = list(dict.fromkeys(line.strip() for line in (ROOT / "LICENSE").read_text().splitlines() if len(line) > 30))
_TOKENS = [TOKENIZER(line)["input_ids"] for line in LINES]
# The tokens that occur are numbered from 1, because logits for 50,257 would take most of the time.
_NUMBERS = {token: number for number, token in enumerate(sorted({t for line in _TOKENS for t in line}), 1)}
DOCUMENTS = [[_NUMBERS[token] for token in line] for line in _TOKENS]
VOCABULARY = len(_NUMBERS) + 1


class Resumable(SamplerTrainerMixin, Trainer):
    pass


def model(cls=GPT2LMHeadModel, dropout=0.0, **options):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 128, "vocab_size": VOCABULARY}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return cls(type(CONFIG)(**CONFIG.to_dict() | sizes | tokens | dropouts | options)).double()


def text(size):
    """With a column that the model doesn't take, and that `pad` can't collate."""
    return datasets.Dataset.from_dict({"input_ids": DOCUMENTS[:size], "text": LINES[:size]})


def pad(rows):
    assert all(set(row) == {"input_ids"} for row in rows)
    padded = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": padded, "attention_mask": (padded > 0).long(), "labels": padded.masked_fill(padded == 0, -100)}


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_ranks(size, function):
    """An Accelerator is global to its process, so every Trainer is made in a fork."""

    def main(rank):
        if size > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        return function()

    return run_ranks(size, main, process_group=size > 1)[0]


def arguments(folder, cls=TrainingArguments, **options):
    """A global batch of 8 on any number of processes."""
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    sizes["gradient_accumulation_steps"] = 4 // ranks()
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False, "bf16": False}
    # With Adam's usual epsilon, the rounding in a gradient that should be 0 would become a whole step.
    training = {"num_train_epochs": 3, "learning_rate": 0.01, "adam_epsilon": 1e-3, "save_steps": 1}
    return cls(str(folder), **sizes | quiet | training | options)


@dataclass
class Step:
    rows: list
    rate: float
    epoch: float
    max_steps: int


class Recorder(TrainerCallback):
    def __init__(self, trainer, kill_in=None):
        self.steps, self.epoch_ends, self.begun, self.rows, self.kill_in = {}, [], [], [], kill_in
        trainer.model.register_forward_pre_hook(self.see, with_kwargs=True)
        trainer.add_callback(self)
        self.trainer = trainer

    def see(self, module, args, kwargs):
        if module.training:
            self.rows += [[token for token in row if token] for row in kwargs["input_ids"].tolist()]

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.rate = optimizer.param_groups[0]["lr"]
        self.begun.append(state.global_step + 1)

    def on_substep_end(self, args, state, control, **_):
        if state.global_step + 1 == self.kill_in:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_end(self, args, state, control, **_):
        everyone = [self.rows] * ranks()
        if ranks() > 1:
            dist.all_gather_object(everyone, self.rows)
        rows = sorted(row for rows in everyone for row in rows)
        self.steps[state.global_step], self.rows = Step(rows, self.rate, state.epoch, state.max_steps), []

    def on_epoch_end(self, args, state, control, **_):
        self.epoch_ends.append(state.global_step)


@dataclass
class Result:
    steps: dict
    epoch_ends: list
    weights: torch.Tensor


def result_of(trainer, checkpoint=None, kill_in=None):
    recorder = Recorder(trainer, kill_in)
    trainer.train(str(checkpoint) if isinstance(checkpoint, os.PathLike) else checkpoint)
    assert recorder.begun == list(recorder.steps)
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    return Result(recorder.steps, recorder.epoch_ends, weights)


def trainer_for(folder, size=22, dropout=0.0, cls=Resumable, args=None, **options):
    data = {"train_dataset": text(size), "data_collator": pad}
    return cls(model(dropout=dropout), arguments(folder, **args or {}), **data | options)


def fit(folder, checkpoint=None, kill_in=None, **options):
    return result_of(trainer_for(folder, **options), checkpoint, kill_in)


def check_same(unbroken, resumed, step):
    """A run that was resumed after `step` is the rest of the unbroken one."""
    assert resumed.steps == {later: each for later, each in unbroken.steps.items() if later > step}, step
    assert resumed.epoch_ends == [end for end in unbroken.epoch_ends if end > step], step
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=1e-6)  # The loss is a float32.
