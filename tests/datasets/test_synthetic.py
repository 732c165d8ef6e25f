import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from megasamplers import PretrainingSampler, ResumableLoader, ShuffledOrder, SyntheticDataset


def factory(name, dtype="float32", **args):
    return {"tensor_factory": name, "args": {"dtype": dtype, **args}}


TOKENS = factory("randint", "int64", low=0, high=50_000, size=[8])
SPEC = {"tokens": TOKENS, "extra": [{"shape": [2, 3], "dtype": "float16"}, factory("rand", size=[2])]}
YAML = """\
tokens:  # für alle
  tensor_factory: randint
  args: {low: 0, high: 5e4, size: [8], dtype: int64}
extra:
  - {shape: [2, 3], dtype: float16}
  - {tensor_factory: rand, args: {size: [2], dtype: float32}}
"""


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_sample_has_the_structure_of_the_spec():
    dataset = SyntheticDataset(SPEC, 3)
    sample = dataset[0]
    assert list(sample) == ["tokens", "extra"]
    assert (sample["tokens"].shape, sample["tokens"].dtype) == ((8,), torch.int64)
    assert_same(sample["extra"][0], torch.zeros(2, 3, dtype=torch.float16))
    assert dataset.bytes_per_sample == 8 * 8 + 6 * 2 + 2 * 4


@pytest.mark.parametrize(
    ("leaf", "expected"),
    [
        ({"shape": [], "dtype": torch.bool}, torch.tensor(False)),
        ({"shape": "2, 1", "dtype": " torch.Long "}, torch.tensor([[0], [0]])),
        ({"shape": 2.0, "dtype": "float", "tensor_factory": None}, torch.zeros(2)),
        (factory("torch.ones", size=["1e1"]), torch.ones(10)),
        (factory("empty", size=[500]), torch.zeros(500)),
        (factory("full", size=[1], fill_value=-float("inf")), torch.tensor([-float("inf")])),
        (factory("full", "bool", size=[1], fill_value=True), torch.tensor([True])),
        (factory("arange", "int32", start=1, end=6, step=2), torch.tensor([1, 3, 5], dtype=torch.int32)),
        (factory("arange", "int64", end=2), torch.tensor([0, 1])),
        (factory("linspace", start=0, end=1, steps=3), torch.tensor([0, 0.5, 1])),
        (factory("logspace", start=0, end=2, steps=3, base=2), torch.tensor([1.0, 2, 4])),
        (factory("eye", n=2), torch.eye(2)),
        (factory("eye", n=1, m=2), torch.tensor([[1.0, 0]])),
        (factory("tensor", data=[[1, 2.5]]), torch.tensor([[1, 2.5]])),
        (factory("normal", size=[2], mean=3, std=0), torch.tensor([3.0, 3])),
        (factory("randint", "int64", size=[2], low=-100, high=-99), torch.tensor([-100, -100])),
    ],
)
def test_each_leaf_makes_its_tensor_and_knows_its_size_beforehand(leaf, expected):
    dataset = SyntheticDataset(leaf)
    assert_same(dataset[7], expected)
    assert dataset.bytes_per_sample == expected.nbytes


def test_fields_may_be_named_like_the_keys_of_a_leaf():
    leaf = {"shape": [1], "dtype": "int64"}
    sample = SyntheticDataset({"shape": leaf, "dtype": [leaf], "args": (leaf,)})[0]
    assert sample == {"shape": torch.tensor([0]), "dtype": [torch.tensor([0])], "args": (torch.tensor([0]),)}


def test_every_way_to_give_a_spec_makes_the_same_samples(tmp_path):
    (tmp_path / "spéc.yaml").write_bytes(b"\xef\xbb\xbf" + YAML.replace("\n", "\r\n").encode())
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    config = OmegaConf.create({"length": 8, "spec": SPEC})
    config.spec.tokens.args.size = ["${length}"]
    forms = [YAML, json.dumps(SPEC), tmp_path / "spéc.yaml", str(tmp_path / "spec.json"), config.spec]
    for form in [*forms, dict(config.spec), dict(reversed(SPEC.items()))]:
        assert_same(SyntheticDataset(form, "1e1", 3.0)[4], SyntheticDataset(SPEC, 10, 3)[4])


@pytest.mark.parametrize(
    "leaf",
    [TOKENS, factory("randperm", "int64", n=20), *(factory(name, size=[4]) for name in ("rand", "randn", "normal"))],
)
def test_a_random_sample_depends_on_the_seed_the_index_and_the_leaf_and_nothing_else(leaf):
    def draws(indices):
        return {
            (seed, index, key): tuple(SyntheticDataset({"a": leaf, "b": leaf}, seed=seed)[index][key].tolist())
            for seed, index, key in itertools.product([0, 1, 2**32], indices, "ab")
        }

    indices = [0, 1, 2**32, 2**70]
    first = draws(indices)
    assert len(set(first.values())) == len(first)
    assert draws(indices[::-1]) == first


def test_integer_samples_are_the_same_in_every_process_and_release():
    assert SyntheticDataset({"tokens": TOKENS}, seed=1)[2]["tokens"][:3].tolist() == [46541, 24348, 33371]


def test_global_generators_and_the_spec_are_left_alone():
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    spec, before = copy.deepcopy(SPEC), generators()
    list(SyntheticDataset(spec, 3))
    assert generators() == before
    assert spec == SPEC


def test_writing_to_a_sample_does_not_change_the_next():
    dataset = SyntheticDataset({"shape": [1], "dtype": "int64"})
    dataset[0].add_(1)
    assert dataset[0].item() == 0


def test_a_finite_dataset_indexes_like_a_list():
    dataset = SyntheticDataset(SPEC, 3)
    assert len(dataset) == len(list(dataset)) == 3
    assert_same(dataset[-1], dataset[np.int64(2)])
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"Sample {index} "):
            dataset[index]


def test_an_endless_dataset_gives_the_same_stream_with_and_without_workers():
    dataset = SyntheticDataset(TOKENS)
    expected = torch.stack(list(itertools.islice(dataset, 8)))
    for workers in (0, 2):
        assert_same(torch.cat(list(itertools.islice(DataLoader(dataset, 2, num_workers=workers), 4))), expected)


def test_a_pickled_dataset_needs_neither_its_file_nor_its_process(tmp_path):
    (tmp_path / "spec.yaml").write_text(YAML)
    dataset = SyntheticDataset(tmp_path / "spec.yaml", 2, seed=5)
    (tmp_path / "spec.yaml").unlink()
    assert_same(pickle.loads(pickle.dumps(dataset))[1], dataset[1])
    assert_same(list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")), list(dataset))


def test_an_endless_dataset_resumes_under_a_sampler():
    def loader():
        dataset = SyntheticDataset(SPEC)
        return ResumableLoader(dataset, PretrainingSampler(ShuffledOrder(len(dataset)), micro_batch_size=2))

    first, resumed = loader(), loader()
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_same(next(iter(resumed)), next(batches))
