import contextlib
import dataclasses
import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.errors import ConfigCompositionException
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch.utils.data import ConcatDataset

import megasamplers as ms
from megasamplers.compat import megatron_lm
from megasamplers.config import schemas
from megasamplers.config.keys import CYCLIC, LOADER_KEYS, NAMES, REQUIRED
from megasamplers.config.samplers import keys_of
from megasamplers.config.settings import flat_settings, without_group_defaults
from tests.support.corpora import write_pair
from tests.support.peers import ROOT
from tests.support.samplers import take

SIZES = {"micro_batch_size": 2, "global_batch_size": 8, "data_parallel_rank": 1, "data_parallel_size": 2}
LENGTHS = [1 + index % 7 for index in range(30)]
CORPUS = ms.Corpus({"web": range(10), "code": range(20)})
BY_HAND = {
    "sequential": ({}, lambda: ms.MegatronPretrainingSampler(30, 0, **SIZES)),
    "random": ({"seed": 7}, lambda: ms.MegatronPretrainingRandomSampler(30, 0, seed=7, **SIZES)),
    "vision": (
        {"data_sharding": False},
        lambda: ms.MegatronVisionPretrainingRandomSampler(None, 30, 0, data_sharding=False, **SIZES),
    ),
    "batch": ({}, lambda: ms.MegatronPretrainingBatchSampler(30, 0, drop_last=True, **SIZES)),
    "random_batch": ({}, lambda: ms.MegatronPretrainingRandomBatchSampler(30, 0, drop_last=True, **SIZES)),
    "shuffled": ({"seed": 7, "block_size": 3}, lambda: ms.PretrainingSampler(ms.ShuffledOrder(30, 7, 3), **SIZES)),
    "evaluation": ({}, lambda: ms.EvaluationSampler(30, **SIZES)),
    "blend": (
        {"sizes": [10, 20], "weights": [3, 1], "order": "sequential"},
        lambda: ms.PretrainingSampler(
            ms.BlendedOrder([ms.SequentialOrder(10), ms.SequentialOrder(20)], [3, 1]), **SIZES
        ),
    ),
    "corpus": ({"weights": {}, "seed": 7}, lambda: ms.build_sampler({"name": "corpus", "seed": 7}, CORPUS, **SIZES)),
    "token_budget": (
        {"lengths": LENGTHS, "max_tokens": 12},
        lambda: ms.TokenBudgetSampler(LENGTHS, max_tokens=12, data_parallel_rank=1, data_parallel_size=2),
    ),
}


def same(first, second):
    return (take(first, 20), first.state_dict()) == (take(second, 20), second.state_dict())


def composed(*overrides):
    with initialize_config_module("megasamplers.conf", version_base=None):
        return compose(overrides=list(overrides)).sampler


@pytest.mark.parametrize("name", NAMES)
def test_each_name_builds_its_sampler_from_a_dict_a_dictconfig_a_dataclass_and_the_hydra_group(name):
    own, by_hand = BY_HAND[name]
    values = {key: value for key, value in SIZES.items() if key in keys_of(name)} | own
    group = composed(f"+sampler={name}", *(f"sampler.{key}={value}" for key, value in values.items()))
    flat = {"name": name, **values}
    for config in (flat, OmegaConf.create(flat), schemas.SCHEMAS[name](**flat), group):
        assert same(ms.build_sampler(config, CORPUS if name == "corpus" else 30), by_hand())


@pytest.mark.parametrize("group", NAMES)
def test_any_group_works_under_any_other_name(group):
    config = composed(f"+sampler={group}")
    for name, (own, by_hand) in BY_HAND.items():
        config.name, values = name, {key: value for key, value in SIZES.items() if key in keys_of(name)} | own
        for form in (config, without_group_defaults(flat_settings(config, {}))):  # The second is a trainer's.
            assert same(ms.build_sampler(form, CORPUS if name == "corpus" else 30, **values), by_hand()), name


def test_a_key_that_the_user_set_is_still_an_error_under_another_name():
    changed = composed("+sampler=shuffled", "sampler.name=random", "sampler.hidden_size=64")
    for config in (changed, {"name": "random", "micro_batch_size": 1, "hidden_size": 4096}):
        with pytest.raises(ms.SamplerConfigError, match="hidden_size is not a setting of random"):
            ms.build_sampler(config, 30)


@pytest.mark.parametrize(("overrides", "loss_mask"), [([], [1, 1]), (["sampler.pad_token=0"], [1, 0])])
def test_a_pad_token_of_0_counts_as_given_and_the_group_gives_none(tmp_path, overrides, loss_mask):
    config, prefix = composed("+sampler=corpus", *overrides), write_pair(tmp_path / "a", [[5, 6, 0]])
    (batch,) = ms.build_dataloader(None, config, data_path=prefix, seq_length=2)
    assert batch["loss_mask"].tolist() == [loss_mask]
    (batch,) = ms.build_dataloader(ms.PackedDataset([[5, 6, 7]], 4, multiple=4), config)
    assert batch["tokens"].tolist() == [[5, 6, 7, 0]]


@pytest.mark.parametrize("name", NAMES)
def test_each_schema_has_every_key_that_can_be_written_down(name):
    fields = {field.name for field in dataclasses.fields(schemas.SCHEMAS[name])}
    assert fields - {"name", *LOADER_KEYS} == keys_of(name) - {"group", "dataset"}


@pytest.mark.parametrize("kind", [*NAMES.values(), CYCLIC], ids=[*NAMES, "cyclic"])
def test_the_table_has_each_argument_of_a_sampler_with_the_same_default(kind):
    for function in filter(None, (kind.sampler, kind.order)):
        for key, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                assert kind.keys[key][1] == parameter.default, key


def test_the_docs_give_each_key_its_names_and_its_default():
    training = {name for name in NAMES if "rampup_batch_size" in keys_of(name)}
    words = {"all": set(NAMES), "training": training, "NVIDIA's": {n for n in NAMES if "drop_last" in keys_of(n)}}
    table = (ROOT / "docs/config.md").read_text().partition("| Key | For | Default |")[2].partition("\n\n")[0]
    documented = set()
    for row in table.splitlines()[2:]:
        keys, names, defaults = (cell.strip() for cell in row.split("|")[1:4])
        keys = re.findall(r"`(\w+)`", keys)
        given, _, excepted = names.replace("`", "").partition(" but ")
        names = {name for word in given.split(", ") for name in words.get(word, [word])} - {*excepted.split(", ")}
        defaults = defaults.replace("`", "").split(", ")
        for key, text in zip(keys, defaults if len(defaults) == len(keys) else defaults * len(keys), strict=True):
            for name in names:
                documented.add((name, key))
                default = NAMES[name].keys[key][1]  # Where it is None, the docs say in words what happens.
                assert default is None or text == ("required" if default == REQUIRED else str(default).lower()), key
    assert documented == {(name, key) for name in NAMES for key in keys_of(name)}


def test_a_composed_config_can_be_pickled_and_so_can_those_in_old_checkpoints_be_read():
    for name in NAMES:
        config = composed(f"+sampler={name}")
        assert pickle.loads(pickle.dumps(config)) == config
    for released in ("Sequential", "Random", "Vision", "Shuffled", "Evaluation", "Blend", "TokenBudget"):
        assert pickle.loads(f"cmegasamplers.config.schemas\n{released}\n.".encode()) in schemas.SCHEMAS.values()


@pytest.mark.parametrize("override", ["sampler.sed=7", "sampler.seed=abc"])
def test_the_schemas_catch_typos_and_types(override):
    with pytest.raises(ConfigCompositionException):
        composed("+sampler=random", override)


def test_a_users_own_hydra_app_can_use_the_group(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "defaults:\n  - sampler: sequential\n  - _self_\nsampler:\n  micro_batch_size: 2\n"
    )
    (tmp_path / "app.py").write_text(
        "import hydra, megasamplers\n"
        "@hydra.main(config_path='.', config_name='config', version_base=None)\n"
        "def main(config):\n"
        "    print('RESULT', list(megasamplers.build_sampler(config.sampler, 6)))\n"
        "main()\n"
    )
    command = [sys.executable, "app.py", "sampler=random", "sampler.seed=7", "sampler.consumed_samples=2e0"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f"RESULT {list(ms.MegatronPretrainingRandomSampler(6, 2, 2, 0, 1, seed=7))}" in output


def test_instantiate_works_with_nested_targets():
    def target(name, **arguments):
        return {"_target_": f"megasamplers.{name}", **arguments}

    orders = [target("SequentialOrder", total_samples=10), target("ShuffledOrder", total_samples=20)]
    order = target("BlendedOrder", orders=orders, weights=[3, 1], changes={8: [1, 1]})
    schedule = target("BatchSchedule.rampup", start=2, increment=2, samples=8, final=4)
    sampler = target("PretrainingSampler", order=order, micro_batch_size=2, global_batch_size=schedule)
    loader = instantiate(OmegaConf.create(target("ResumableLoader", batch_sampler=sampler)), dataset=range(30))
    expected = ms.BlendedOrder([ms.SequentialOrder(10), ms.ShuffledOrder(20)], [3, 1], {8: [1, 1]})
    assert torch.cat(take(loader, 10)).tolist() == expected.take(range(20)).tolist()
    random = instantiate(
        target("MegatronPretrainingRandomSampler", total_samples=30, consumed_samples=0, seed=7, **SIZES)
    )
    packed = instantiate(
        target("TokenBudgetSampler", lengths=LENGTHS, max_tokens=12, data_parallel_rank=1, data_parallel_size=2)
    )
    assert same(random, BY_HAND["random"][1]())
    assert same(packed, BY_HAND["token_budget"][1]())


@pytest.mark.parametrize(("kind", "name"), [("single", "sequential"), (" Cyclic", "random"), ("BATCH", "Batch ")])
def test_dataloader_type_stands_for_name(kind, name):
    assert same(ms.build_sampler({"dataloader_type": kind, **SIZES}, 30), ms.build_sampler({"name": name, **SIZES}, 30))


def test_cyclic_with_data_sharding_is_megatron_lms_sampler():
    sampler = ms.build_sampler({"dataloader_type": "cyclic", "data_sharding": "false", **SIZES}, 30)
    assert same(sampler, megatron_lm.MegatronPretrainingRandomSampler(None, 30, 0, data_sharding=False, **SIZES))


@pytest.mark.parametrize(
    "count",
    [1e3, "1_000", "1e3", " 1000 ", 1000.0, np.int32(1000), np.float32(1000), torch.tensor(1000.0), np.array(1000)],
)
def test_counts_read_as_people_and_frameworks_give_them(count):
    config = {"name": "shuffled", "micro_batch_size": count, "seed": count, "consumed_samples": count}
    clean = ms.build_sampler({key: value if key == "name" else 1000 for key, value in config.items()}, 1000)
    assert same(ms.build_sampler(config, count), clean)


def test_a_large_number_that_a_float_has_rounded_is_refused():
    assert ms.ShuffledOrder(1e18, seed=2.5e18) == ms.ShuffledOrder(10**18, seed=25 * 10**17)
    with pytest.raises(ms.SamplerConfigError, match="seed=.* came as a float"):
        ms.ShuffledOrder(10, seed=float(12035550249420947055))


def test_megatrons_keys_are_taken_as_they_come_together():
    config = {"micro_batch_size": 2, "data_sharding": False, "drop_last": True}
    assert ms.build_sampler(config, 10, dataloader_type="cyclic").order == ms.RandpermOrder(10)
    assert ms.build_sampler(config, 10, dataloader_type="single").order == ms.SequentialOrder(10)
    with pytest.raises(ms.SamplerConfigError, match="drop_last must be True"):
        ms.build_sampler(config, 10, dataloader_type="cyclic", drop_last=False)


def test_an_original_schedule_counts_in_tokens_too():
    config = {"name": "shuffled", "micro_batch_size": 2, "step_batch_size_schedule": "0:4 1K:8", "seq_length": 100}
    config |= {"skip_steps": [5], "consumed_samples": 28}
    assert same(ms.build_sampler(config, 99, original_global_batch_size="0:4 1K:8"), ms.build_sampler(config, 99))


def test_a_float32_count_that_may_have_been_rounded_is_refused():
    with pytest.raises(ms.SamplerConfigError, match="float32"):
        ms.build_sampler({"name": "shuffled", "micro_batch_size": 1}, 10, consumed_samples=torch.tensor(2.0**25))


@pytest.mark.parametrize(
    "keys",
    [
        {"global_batch_size": 8, "rampup_batch_size": "[4, 4, 1.2e1]"},
        {"global_batch_size": 8, "rampup_batch_size": OmegaConf.create([4, 4, 12])},
        {"global_batch_size": "8", "rampup_batch_size": "4 4 12"},
        {"step_batch_size_schedule": "0:4 1.2K:8", "seq_length": 100},
        {"global_batch_size": "0:4,12:8"},
    ],
)
@pytest.mark.parametrize("name", ["sequential", "random", "batch", "shuffled"])
def test_every_way_of_writing_a_ramp_up_gives_the_same_steps(name, keys):
    sampler = ms.build_sampler({"name": name, "micro_batch_size": 2, **keys}, 100)
    assert sampler.state_dict()["steps"] == [[0, 4], [12, 8]]


def test_overrides_win_and_fill_missing_values():
    config = OmegaConf.create(
        {"dataloader_type": "single", "micro_batch_size": "???", "seed": "${consumed_samples}", "consumed_samples": 4}
    )
    assert ms.build_sampler(config, 30, name="shuffled", micro_batch_size=2).order == ms.ShuffledOrder(30, seed=4)
    with pytest.raises(ms.SamplerConfigError, match="micro_batch_size has no usable value"):
        ms.build_sampler(config, 30, name="shuffled")


def test_build_dataloader_passes_on_loader_options_and_the_dataset():
    dataset = ms.RandomSeedDataset(range(8))
    config = {"name": "vision", "micro_batch_size": 2, "num_workers": "2", "persistent_workers": "True"}
    loader = ms.build_dataloader(dataset, config, collate_fn=list)
    assert (loader.num_workers, loader.persistent_workers, loader.batch_sampler.dataset) == (2, True, dataset)
    assert len(list(ms.build_dataloader(dataset, config, num_workers=0))) == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"weights": [0.75, 0.25], "changes": {8: [1, 1]}},
        {"weights": {"web": 3, "code": 1}, "changes": {"8": {"code": 1, "web": 1}}, "sizes": {"web": 10, "code": 20}},
        {"weights": [30, "web", 10, "code"], "changes": [[8, [1, "code", 1, "web"]]], "sizes": {"web": 10, "code": 20}},
        {
            "weights": "0.75 /data/web 0.25 /data/code",
            "changes": "[[8, [1, 1]]]",
            "sizes": {"/data/web": 10, "/data/code": 20},
        },
        {"weights": [1, "code", 3, "web"], "sizes": {"web": 10, "code": "2e1"}, "changes": {8: "1,1"}},
    ],
)
def test_every_way_of_writing_a_blend_over_a_concat_dataset_gives_the_same_stream(keys):
    config = OmegaConf.create({"name": "blend", "micro_batch_size": 4, **keys})
    loader = ms.build_dataloader(ConcatDataset([["web"] * 10, ["code"] * 20]), config)
    assert [batch.count("web") for batch in take(loader, 4)] == [3, 3, 2, 2]


def test_a_blend_without_weights_draws_by_size_and_shuffles_equal_sources_differently():
    order = ms.build_sampler({"name": "blend", "micro_batch_size": 1, "sizes": [20, 20, 40]}, 80).order
    assert sorted(order.take(range(80))) == list(range(80))
    assert order.orders[0].take(range(20)).tolist() != order.orders[1].take(range(20)).tolist()


@pytest.mark.parametrize("weights", [["75%", "25%"], "web:0.9,code:0.1", "2/3 1/3", ["0,7", "0,3"], ["web", "code"]])
def test_weights_that_are_no_numbers_are_not_taken_for_names(weights):
    with pytest.raises(ms.SamplerConfigError, match="must give each of the 2 sources a weight"):
        ms.build_sampler({"name": "blend", "micro_batch_size": 1, "sizes": [20, 60], "weights": weights}, 80)


def test_token_lengths_come_from_the_dataset_or_a_file(tmp_path):
    np.save(tmp_path / "längen.npy", LENGTHS)
    config = {"name": "token_budget", "max_tokens": 12, "data_parallel_rank": 1, "data_parallel_size": 2}
    dataset = type("Dataset", (list,), {"lengths": LENGTHS})(range(30))
    assert same(ms.build_dataloader(dataset, config).batch_sampler, BY_HAND["token_budget"][1]())
    assert same(ms.build_sampler(config, None, lengths=str(tmp_path / "längen.npy")), BY_HAND["token_budget"][1]())


def nested(levels):
    return [nested(levels - 1)] if levels else 1


BLEND = {"name": "blend", "sizes": {"web": 10, "code": 20}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "shufled"}, "Did you mean shuffled"),
        ({"name": None}, "has no name"),
        ({"micro_batchsize": 2}, "Did you mean micro_batch_size"),
        ({"micro_batch_size": None}, "needs micro_batch_size"),
        ({"micro_batch_size": 2.5}, "micro_batch_size=2.5 is not a whole number"),
        ({"micro_batch_size": True}, "micro_batch_size=True"),
        ({"consumed_samples": float("nan")}, "consumed_samples=nan"),
        ({"consumed_samples": "-4"}, "consumed_samples=-4"),
        ({"consumed_samples": "1e999999999"}, "consumed_samples"),
        ({"consumed_samples": torch.tensor([4, 4])}, "consumed_samples"),
        ({"drop_last": "maybe"}, "drop_last='maybe'"),
        ({"dataloader_type": "single"}, "contradicts"),
        ({"block_size": 4}, "block_size is not a setting of random"),
        ({"total_samples": 31}, "total_samples=31"),
        ({"rampup_batch_size": [2, 2, 8]}, "global_batch_size=None"),
        ({"step_batch_size_schedule": "0:2", "global_batch_size": 2}, "Keep one"),
        ({"name": "batch"}, "needs global_batch_size"),
        ({"global_batch_size": 2**25}, r"2\^24"),
        ({"skip_steps": nested(64)}, "64 levels"),
        ({"skip_steps": "1" * 2**24}, "16 MiB"),
        ({"name": "sequential", "drop_last": False, "skip_steps": [1]}, "drop_last=True"),
        ({**BLEND, "weights": {"web": 1, "cod": 1}}, "Did you mean code"),
        ({**BLEND, "weights": {"web": 1}}, "names 1 sources"),
        ({**BLEND, "weights": [1, "web", 1]}, "weights="),
        ({**BLEND, "weights": [1, "web", 1, "web"]}, "twice"),
        ({**BLEND, "sizes": [10, 10]}, "sizes add up to 20"),
    ],
)
def test_a_bad_config_names_its_key(keys, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        ms.build_sampler({"name": "random", "micro_batch_size": 2, **keys}, 30)


words = st.sampled_from(["web", "code", "0", "1", "2.5", "-1", "nan", "1e400", "", "[", "]", "3-4", "'"]) | st.text(
    max_size=3
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | words | st.lists(words, max_size=5).map(" ".join),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words | st.integers(0, 9), inner, max_size=2),
    max_leaves=6,
)


@pytest.mark.long
@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from(list(NAMES)), st.data())
def test_any_value_for_any_key_gives_a_working_sampler_or_a_clear_error(name, data):
    config = {"name": name, **{key: value for key, value in SIZES.items() if key in keys_of(name)}, **BY_HAND[name][0]}
    keys = ["weights", "changes", "sizes"] if name == "blend" else sorted(keys_of(name) - {"dataset"})
    config |= data.draw(st.dictionaries(st.sampled_from(keys), values, max_size=2))
    with contextlib.suppress(ms.SamplerConfigError):
        assert all(
            index < 30
            for batch in take(ms.build_sampler(config, CORPUS if name == "corpus" else 30), 3)
            for index in batch
        )


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(["weights", "changes"]), values)
def test_any_blend_list_gives_a_blend_or_a_clear_error(key, value):
    with contextlib.suppress(ms.SamplerConfigError):
        assert ms.build_sampler({**BLEND, "micro_batch_size": 1, key: value}, 30).order.take(range(40)).max() < 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", ["step_batch_size_schedule", "global_batch_size"])
def test_thresholds_that_are_probably_tokens_are_refused(key):
    config = {"name": "shuffled", "micro_batch_size": 2, key: "0:768 250B:1536"}
    with pytest.raises(ms.SamplerConfigError, match="(?s)2500 epochs.* set seq_length"):
        ms.build_sampler(config, 10**8)
    ms.build_sampler(config, 10**8, seq_length=4096)
    ms.build_sampler(config, 10**8, seq_length=1)
    ms.build_sampler(config, 10**12)
