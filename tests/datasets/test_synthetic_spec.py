import re
import resource

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from megasamplers import SamplerConfigError, SyntheticDataset
from tests.support.processes import run_ranks

ZEROS = {"shape": [1], "dtype": "int8"}


def factory(name, **args):
    return {"tensor_factory": name, "args": {"dtype": "float32", **args}}


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        ({}, "={} describes no tensor"),
        ([], "=[] describes no tensor"),
        (7, "=7 describes no tensor"),
        ({"shape": [2]}, " lacks dtype"),
        ({"dtype": "int8"}, " lacks shape"),
        ({"shape": [2], "dtyp": "int8"}, " can't have the key 'dtyp'. Did you mean dtype?"),
        ({**ZEROS, **factory("ones", size=[1])}, " can't have the key 'shape'"),
        ({"shape": [2, 0], "dtype": "int8"}, ".shape[1]=0 is too small"),
        ({"shape": [2.5], "dtype": "int8"}, ".shape[0]=2.5 is not a whole number"),
        ({"shape": [True], "dtype": "int8"}, ".shape[0]=True is not a number"),
        ({"shape": [1] * 65, "dtype": "int8"}, ".shape has 65 dimensions"),
        ({"shape": [2], "dtype": "flaot32"}, ".dtype='flaot32' is not known. Did you mean float32?"),
        ({"args": {"size": [1], "dtype": "int8"}}, " lacks tensor_factory"),
        (factory(None, size=[1]), " lacks tensor_factory"),
        (factory("tensor", data=[[], 0]), ".args.data[0]=[] is not a number"),
        ({"tensor_factory": "ones"}, " lacks args"),
        ({"tensor_factory": "ones", "args": [1]}, ".args=[1] must be a mapping"),
        ({"tensor_factory": "ones", "args": {"size": [1]}}, ".args lacks dtype"),
        (factory("randint", size=[1]), ".args lacks high"),
        (factory("randint", size=[1], low=5, high=5), ": torch.randint refuses"),
        (factory("rand", size=[1], dtype="int64"), ": torch.rand refuses"),
        (factory("ones", size=[1], device="cuda"), ".args can't have the key 'device'"),
        (factory("full", size=[9], fill_value=300, dtype="int8"), ": torch.full refuses"),
        (factory("arange", end=3, step=1.5, dtype="int64"), ".args.step=1.5 is not a whole number"),
        (factory("arange", end=5, step=0), " has no elements"),
        (factory("tensor", data=[[1], [1, 2]]), ": torch.tensor refuses"),
        *((factory(name), f".tensor_factory='{name}' is not known") for name in ("load", "from_file", "manual_seed")),
    ],
)
def test_an_error_gives_the_path_of_the_bad_leaf(leaf, message):
    with pytest.raises(SamplerConfigError, match=re.escape("spec.inputs[1]" + message)):
        SyntheticDataset({"inputs": [ZEROS, leaf]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ZEROS, 0), "num_examples=0 is too small"),
        ((ZEROS, 2**62 + 1), "num_examples=.* is too large"),
        ((ZEROS, 1, -1), "seed=-1 is too small"),
        (("missing.yaml",), "Can't read missing.yaml"),
        (("a: [",), "spec is not valid YAML"),
        (("a: !!python/name:len",), "spec is not valid YAML"),
        ((OmegaConf.create({"shape": "${nowhere}", "dtype": "int8"}),), "spec can't be resolved.*nowhere"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SamplerConfigError, match=message):
        SyntheticDataset(*arguments)


def test_specs_past_the_limits_are_refused_without_the_memory_that_they_ask_for():
    deep, looped, doubled = ZEROS, [], ZEROS
    looped.append(looped)
    for _ in range(64):
        deep = [deep]
    for _ in range(14):
        doubled = [doubled, doubled]

    def refusals(rank):
        with open("/proc/self/statm") as file:
            cap = int(file.read().split()[0]) * resource.getpagesize() + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        half = {"shape": [2**33 + 1], "dtype": "int8"}
        for spec, message in [
            ({"small": ZEROS, "big": {"shape": [10**6, 10**6], "dtype": "int8"}}, "931.3 GiB.*Shrink spec.big"),
            ([half, half], "One sample of spec needs"),
            ({"shape": [2**62] * 64, "dtype": "int8"}, "more than 2\\^62 elements"),
            (factory("arange", end=1, step=1e-12), "needs"),
            (factory("arange", end="1e399"), "more than 2\\^62 elements"),
            (factory("eye", n=10**6), "needs"),
            (factory("randperm", n=10**12), "needs"),
            (factory("linspace", start=0, end=1, steps=10**12), "needs"),
            (deep, "64 levels"),
            (looped, "64 levels"),
            ("[" * 10**5, "64 levels"),
            (doubled, "limit of 10000 tensors"),
            ("#" * (2**24 + 1), "16 MiB"),
        ]:
            with pytest.raises(SamplerConfigError, match=message):
                SyntheticDataset(spec)

    run_ranks(1, refusals, process_group=False)


NAMES = ["zeros", "empty", "full", "rand", "randint", "normal", "randperm", "arange", "linspace", "eye", "tensor"]
KEYS = ["shape", "dtype", "tensor_factory", "args", "size", "fill_value", "high", "n", "end", "step", "data", "x"]
DTYPES = st.sampled_from(["bool", "uint8", "int64", "uint64", "float32", "bfloat16", "complex64", "float8_e5m2"])
NUMBERS = st.integers(-2, 4) | st.sampled_from([0.5, 2**63, -(2**70), 1e300, "1e399", float("nan"), float("inf")])
JUNK = st.recursive(
    NUMBERS | DTYPES | st.sampled_from([None, True, b"x", "[", *NAMES]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYS, 1, None]), inner, max_size=3),
    max_leaves=8,
)
VALID = [
    factory("full", size=[2], fill_value=1),
    factory("randint", size=[2], low=0, high=3),
    factory("normal", size=[2], mean=0, std=1),
    factory("randn", size=[2]),
    factory("randperm", n=2),
    factory("arange", start=0, end=3, step=1),
    factory("logspace", start=0, end=1, steps=2, base=2),
    factory("eye", n=2, m=3),
    factory("tensor", data=[1]),
]


@st.composite
def nearly_valid(draw):
    leaf = draw(st.sampled_from(VALID))
    key = draw(st.sampled_from(list(leaf["args"])))
    return {**leaf, "args": {**leaf["args"], "dtype": draw(DTYPES), key: draw(NUMBERS | JUNK)}}


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(nearly_valid() | JUNK | st.text("{}[]:,-&*!? \n\0\ud800shapedty01", max_size=30))
def test_any_spec_is_either_refused_clearly_or_makes_repeatable_samples_of_the_promised_size(spec):
    try:
        dataset = SyntheticDataset(spec)
    except SamplerConfigError:
        return
    samples = [torch.utils._pytree.tree_leaves(dataset[3]) for _ in range(2)]
    assert sum(tensor.nbytes for tensor in samples[0]) == dataset.bytes_per_sample
    assert repr(samples[0]) == repr(samples[1])
