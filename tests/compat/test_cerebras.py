import copy
import itertools

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from megasamplers import SamplerConfigError, SyntheticDataset
from megasamplers.compat.cerebras import SyntheticDataProcessor

INPUTS = {
    "input_ids": {"tensor_factory": "randint", "args": {"high": 10**9, "size": [1], "dtype": "int32"}},
    "mask": {"shape": [2, 3], "dtype": "bool"},
}
PARAMS = {"data_processor": "SyntheticDataProcessor", "batch_size": 2, "num_examples": 5, "synthetic_inputs": INPUTS}


def indices(params=PARAMS, **changes):
    """The first few batches, with each sample turned back into its index."""
    dataset = SyntheticDataset(INPUTS, 20, seed=changes.get("shuffle_seed", 0))
    index_of = {sample["input_ids"].item(): index for index, sample in enumerate(dataset)}
    loader = SyntheticDataProcessor({**params, **changes} if changes else params).create_dataloader()
    return [[index_of[row.item()] for row in batch["input_ids"]] for batch in itertools.islice(loader, 4)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [[0, 1], [2, 3], [4]]),
        ({"drop_last": True}, [[0, 1], [2, 3]]),
        ({"drop_last": "false", "batch_size": "3", "num_workers": None}, [[0, 1, 2], [3, 4]]),
        ({"num_examples": None, "drop_last": True, "num_workers": 2, "timeout": 60}, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ({"sampler": [4, 0, 2]}, [[4, 0], [2]]),
        ({"batch_sampler": [[3], [1, 0, 2]]}, [[3], [1, 0, 2]]),
    ],
)
def test_the_params_decide_the_batches(changes, expected):
    assert indices(**changes) == expected


def test_params_may_be_yaml_or_omegaconf(tmp_path):
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(PARAMS))
    for params in (tmp_path / "params.yaml", yaml.safe_dump(PARAMS), OmegaConf.create(PARAMS)):
        assert indices(params) == [[0, 1], [2, 3], [4]]


def test_a_seeded_shuffle_repeats_and_changes_neither_the_global_generator_nor_the_params():
    params, before = copy.deepcopy(PARAMS), torch.get_rng_state()
    first, again, other = (indices(params, shuffle=True, shuffle_seed=seed, batch_size=5) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first[0]) == [0, 1, 2, 3, 4]
    assert torch.equal(torch.get_rng_state(), before)
    assert params == PARAMS


def test_an_unknown_key_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="'num_worker' is ignored. Did you mean num_workers?"):
        SyntheticDataProcessor({**PARAMS, "num_worker": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": None}, "lacks batch_size"),
        ({"batch_size": 0}, "batch_size=0 is too small"),
        ({"batch_size": 2**24 + 1}, "batch_size=16777217 is too large"),
        ({"num_examples": -1}, "num_examples=-1 is too small"),
        ({"batch_size": 6, "drop_last": True}, "num_examples=5 is less than batch_size=6"),
        ({"synthetic_inputs": None}, "lacks synthetic_inputs"),
        ({"synthetic_inputs": {"x": [{"shape": [1]}]}}, r"synthetic_inputs\.x\[0\] lacks dtype"),
        ({"shuffle": True, "num_examples": None}, "can't shuffle endless data"),
        ({"shuffle": True, "sampler": [0]}, "sampler and shuffle each set the order"),
        ({"sampler": "random"}, "sampler='random' must be a sampler object"),
        ({"timeout": 5}, "timeout=5.0 must be 0, or positive with num_workers"),
    ],
)
def test_bad_params_are_refused_at_construction(changes, message):
    with pytest.raises(SamplerConfigError, match=message):
        SyntheticDataProcessor({**PARAMS, **changes})
