"""Runs jobs under torchtitan 0.3.0, from a server as Megatron's are. This file is also a module of its configs."""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import shlex
import sys
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.megatron_data import VOCABULARY
from tests.support.megatron_jobs import Server
from tests.support.peers import PEERS

EOS = VOCABULARY - 1
# A later argument overrides an earlier one.
ARGUMENTS = f"""
    --module {__name__} --config tiny --hf_assets_path tokenizer --debug.seed 1 --training.steps 6 --training.seq_len 8
    --training.local_batch_size 2 --training.global_batch_size 8 --training.mixed_precision_param float32
    --parallelism.spmd_backend partial_dtensor
"""


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models

    Path(folder).mkdir()
    Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")).save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": str(EOS)}))


def tiny():
    """Llama 3's debug config, with a smaller model and room for the tests' tokens."""
    from torchtitan.models import llama3
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config, dim = llama3_debugmodel(), 16
    model = config.model_spec.model
    model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = model.lm_head.in_features = dim
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    rope = llama3.ComplexRoPE.Config(dim=dim // 2, max_seq_len=64)
    model.layers = llama3._build_llama3_layers(
        n_layers=2, dim=dim, n_heads=2, hidden_dim=dim, rope=rope, attn_backend="flex"
    )
    config.loss, config.activation_checkpoint = config.loss.loss_fn, None
    config.loss.global_vocab_size, config.training.disable_cuda_graphs = VOCABULARY, True
    return config


class TitanServer(Server):
    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)

    def train(self, keys, arguments="", ranks=1):
        """Under the launcher, or with `keys` None on torchtitan's own loader."""
        return self.run(ranks, launch, keys, f"{ARGUMENTS} {arguments}")

    def refusal(self, keys, arguments="", ranks=1):
        """The output of a job whose ranks all end with the launcher's exit code for bad input."""
        return self.run(ranks, _refused, keys, f"{ARGUMENTS} {arguments}").output


def launch(keys, arguments):
    module, ours = ("torchtitan.train", []) if keys is None else ("megasamplers", ["torchtitan", *shlex.split(keys)])
    sys.argv = [module, *ours, *shlex.split(arguments)]
    runpy.run_module(module, run_name="__main__")


def _refused(keys, arguments):
    try:
        launch(keys, arguments)
    except SystemExit as stop:
        assert stop.code == 2
    else:
        raise AssertionError("It wasn't refused.")


def _start():
    warnings.simplefilter("ignore")
    os.environ.update(TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")
    sys.path.insert(0, str(PEERS / "torchtitan"))
    importlib.import_module("tests.support.torchtitan_without_gpu").apply()
    from torchtitan import trainer

    trainer.time = types.SimpleNamespace(**vars(trainer.time) | {"sleep": lambda _: None})  # It ends on a nap of 2 s.
    _take_notes(trainer.Trainer, trainer.Validator, trainer.MetricsProcessor)
    tiny()  # For its imports.
    gc.freeze()


def _take_notes(trainer, validator, metrics):
    """Of what the model is fed and of its losses, in the form that Megatron's script does."""
    now = {}

    def note(**facts):
        with open(f"{os.environ['NOTES']}/{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps(now | facts | {"rank": int(os.environ["RANK"])}), file=file)

    def before(owner, name, observe):
        method = getattr(owner, name)

        def observed(self, *arguments, **keywords):
            observe(self, *arguments, **keywords)
            return method(self, *arguments, **keywords)

        setattr(owner, name, observed)

    def fed(_, inputs, labels, *__):
        note(tokens=inputs["input"].tolist(), positions=inputs["positions"].tolist(), labels=labels.tolist())

    before(trainer, "train_step", lambda self, _: now.update(iteration=self.step, training=True))
    before(validator, "validate", lambda *_: now.update(training=False))
    before(trainer, "post_dataloading_process", fed)
    before(validator, "post_dataloading_process", fed)
    before(metrics, "log", lambda _, step, loss, *__, **___: note(loss=loss))
    before(metrics, "log_validation", lambda _, loss, step: note(loss=loss))
