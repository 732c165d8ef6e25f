"""Other projects' released code, which scripts/setup puts in .venv/peers."""

import functools
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
PEERS = Path(os.environ.get("MEGASAMPLERS_PEERS", ROOT / ".venv" / "peers"))


def python_with(overlay):
    """The interpreter that has NeMo 2.7 ("nemo2"), or the newest Lightning, Hydra and OmegaConf ("newest")."""
    return str(PEERS / overlay / "bin" / "python")


def load(path, stand_ins=None):
    """One released module, run as it is. `stand_ins` take the place of imports that have no part in sampling."""
    file = next(PEERS.glob(path), None)
    assert file, f"{PEERS / path} is missing: run scripts/setup --dev"
    spec = importlib.util.spec_from_file_location(file.name.split(".")[0], file)
    module = importlib.util.module_from_spec(spec)
    before = {name: sys.modules.get(name) for name in stand_ins or {}}
    sys.modules.update(stand_ins or {})
    try:
        spec.loader.exec_module(module)
    finally:
        for name, original in before.items():
            sys.modules.pop(name)
            if original is not None:
                sys.modules[name] = original
    return module


def _blanks(*names):
    return {name: mock.MagicMock() for name in names}


@functools.cache
def nemo():
    quiet = types.SimpleNamespace(logging=types.SimpleNamespace(info=lambda *_: None))
    decorators = types.SimpleNamespace(experimental=lambda cls: cls)
    stand_ins = {"nemo.utils": quiet, "nemo.utils.decorators": decorators}
    return load("nemo-2.7/nemo/collections/common/data/data_samplers.py", stand_ins)


@functools.cache
def nemo2():
    return load("nemo-2.7/nemo/lightning/data.py", _blanks("lightning.pytorch.overrides.distributed"))


@functools.cache
def nemo_vit_dataset():
    nemo = "nemo-2.4/nemo/collections"
    shared = load(f"{nemo}/multimodal/data/common/data_samplers.py", _blanks("nemo.utils", "webdataset.pytorch"))
    vision = "nemo.collections.vision.data.megatron"
    stand_ins = _blanks(
        "PIL", "torchvision", "torchvision.transforms", f"{vision}.autoaugment", f"{vision}.image_folder"
    )
    stand_ins["nemo.collections.multimodal.data.common.data_samplers"] = shared
    return load(f"{nemo}/vision/data/megatron/vit_dataset.py", stand_ins)


@functools.cache
def nemo_vision():
    nemo = "nemo-2.4/nemo/collections"
    base = load(f"{nemo}/nlp/data/language_modeling/megatron/data_samplers.py", _blanks("nemo.utils"))
    stand_ins = {
        "nemo.collections.nlp.data.language_modeling.megatron.data_samplers": base,
        "nemo.collections.vision.data.megatron.vit_dataset": nemo_vit_dataset(),
    }
    return load(f"{nemo}/vision/data/megatron/data_samplers.py", stand_ins)


@functools.cache
def megatron_lm():
    names = ("core", "core.datasets.utils", "training", "training.dist_signal_handler")
    return load("megatron-lm/megatron/training/datasets/data_samplers.py", _blanks(*(f"megatron.{n}" for n in names)))


@functools.cache
def megatron_calculator():
    """That of megatron-core 0.19, which has the step schedule. The installed 0.16 has the ramp-up."""
    return load("megatron-lm/megatron/core/num_microbatches_calculator.py")


@functools.cache
def bridge():
    return load("bridge/megatron/bridge/data/samplers.py")


@functools.cache
def fairseq():
    return load("fairseq/data_utils_fast.*.so")
