"""What the launcher refuses under the real pretrain(), on which ranks, and the keys that let a job go on."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import bridge_script
from tests.support.megatron_data import write_documents
from tests.support.megatron_jobs import CYCLIC, DATA, RUN, command, joined, launch, repeats, until

pytestmark = pytest.mark.usefixtures("token_files")

SIZES = "--split 80,10,10 --global-batch-size 8 --train-iters 12"


def refused(message):
    return pytest.raises(AssertionError, match=f"(?s)(StateMismatch|SamplerConfig)Error: [^\\n]*{message}")


def test_after_stocks_files_have_moved_an_edit_waits_for_the_key_and_is_then_judged(server):
    first = server.pretrain(f"{RUN} {until(6)}")
    os.mkdir("moved")
    for file in [*Path().glob("*.bin"), *Path().glob("*.idx")]:
        shutil.move(file, "moved")
    same, edited = (f"{RUN} --load saved --data-path {a} moved/web {b} moved/code" for a, b in ((3, 1), (1, 3)))
    assert joined(first, server.pretrain(same, keys="")) == server.pretrain(f"{same} --finetune").rows()
    for keys, message in (
        ("", "a file of it can't be read.*original_data_path"),
        ("original_data_path=[3,moved/web,1,moved/code]", "rows of moved/web would come again"),
        ("'original_data_path=1 moved/web 3 moved/code'", "checkpoint says that the job had '3 web 1 code'"),
    ):
        with refused(message):
            server.pretrain(edited, keys=keys)
    unchecked = server.pretrain(edited, keys="allow=unchecked_edit")
    assert repeats(first, unchecked) and "edits are checked" not in unchecked.output


@pytest.mark.parametrize("option", ["--data-args-path", "--per-split-data-args-path"])
def test_a_list_that_is_newer_than_stocks_checkpoint_waits_for_the_key(server, option):
    def write(words, time):
        Path("list").write_text(json.dumps({"train": words, "valid": "math", "test": "math"}) if per_split else words)
        os.utime("list", (time, time))

    per_split = "split" in option
    run = f"{SIZES.removeprefix('--split 80,10,10' * per_split)} {option} list --dataloader-type cyclic"
    write("3 web 1 code", 0)
    first = server.pretrain(f"{run} {until(6)}")
    untouched = server.pretrain(f"{run} --load saved", keys="")
    assert "(edits are checked)" in untouched.output and not repeats(first, untouched)

    key = "'original_data_path=3 web 1 code'"
    write("1 web 3 code", 2**32)
    assert "list is newer than the checkpoint" in command("show saved --step 2")[1]
    for keys, message in (("", "list is newer than the checkpoint.*original_data_path"), (key, "would come again")):
        with refused(message):
            server.pretrain(f"{run} --load saved", keys=keys)
    write("3 web 1 code", 2**32)
    assert joined(*(server.pretrain(f"{run} {until(stop)}", keys=key) for stop in (9, 12))) == untouched.rows()


def _twice_as_long(usual, sizes):
    return usual([2 * sizes[0], *sizes[1:]])


def test_a_script_that_builds_megatrons_datasets_in_its_own_way_is_taken_over_only_unedited(server):
    server.pretrain(f"{RUN} --train-iters 24 {until(6)}")
    server.run(1, _set_saved, "saved/iter_0000006/mp_rank_00/model_optim_rng.pt", {"train_iters": 12})
    assert "edits are checked" not in server.run(1, launch, f"{RUN} --load saved", {}, _twice_as_long).output
    with refused(r"the arguments are edited.*allow=\[unchecked_edit\]"):
        server.run(1, launch, f"{RUN} --load saved --data-path 1 web 3 code", {}, _twice_as_long)


def _set_saved(path, arguments):
    checkpoint = torch.load(path, weights_only=False)
    vars(checkpoint["args"]).update(arguments)
    torch.save(checkpoint, path)


def test_a_dropped_source_is_refused_until_its_unread_rows_are_allowed(server):
    first, run = server.pretrain(f"{RUN} {until(6)}", keys=""), f"{RUN} --load saved --data-path web"
    with refused(r"12 rows will never be trained on.*allow=\[unread_rows\]"):
        server.pretrain(run, keys="")
    job = server.pretrain(run, keys="allow=[unread_rows]")
    assert job.seen() == server.pretrain(run).seen() and not repeats(first, job)


def test_strict_false_uses_state_that_fits(server, stock):
    server.pretrain(f"{CYCLIC} {until(6)}", 2, keys="")
    rows = server.pretrain(f"{CYCLIC} --load saved", keys="strict=false").rows()
    assert rows == {iteration: stock(CYCLIC, 2).rows()[iteration] for iteration in range(7, 13)}


@pytest.mark.parametrize("kind", ["single", "cyclic"])
def test_skips_that_use_up_the_data_are_refused_until_repeats_are_allowed(server, kind):
    write_documents("few", range(1, 8 * 40 + 2))
    run = f"--train-data-path few --eval-iters 0 --global-batch-size 8 --train-iters 4 --dataloader-type {kind}"
    assert not repeats(server.pretrain(run, keys="skip_steps=2"))
    with refused(r"no new rows for 8 of the 16 skipped samples.*allow=\[repeated_rows\]"):
        server.pretrain(run, keys="skip_steps=[2,3]")
    assert len(server.pretrain(run, keys="skip_steps=[2,3] allow=repeated_rows").rows()) == 4


def _row(token):
    tokens = torch.full([8], token)
    return {"tokens": tokens, "labels": tokens, "position_ids": torch.arange(8), "loss_mask": torch.ones(8)}


def _in_order(_, sizes):
    return [tuple(map(_row, range(size))) for size in sizes]


def _shuffled_by_size(_, sizes):
    return [tuple(map(_row, np.random.default_rng(0).permutation(size).tolist())) for size in sizes]


def test_a_new_skip_is_refused_if_the_scripts_longer_dataset_begins_otherwise(server):
    def run(provider, keys, stop=12):
        return server.run(1, launch, f"{RUN} {until(stop)}", keys, provider)

    assert run(_in_order, {}, 6).tokens()[::8] == [*range(48)]
    with refused("104 samples and not 96, and those begin with other rows"):
        run(_shuffled_by_size, {"skip_steps": 8})
    assert run(_in_order, {"skip_steps": 8}).tokens()[::8] == [*range(48, 56), *range(64, 104)]


def _with_logits(option, keys):
    """The hooks that write and read logits need a teacher, so the option is set once the model has been built."""
    from megatron.training import get_args

    def provider(usual, sizes):
        setattr(get_args(), option, "logits")
        return usual(sizes)

    launch(f"{RUN} --train-iters 1", keys, provider)


@pytest.mark.parametrize(
    ("option", "keys"),
    [
        ("logits_load_dir", {"name": "shuffled"}),
        ("logits_load_dir", {"skip_steps": 1}),
        ("logits_save_dir", {"skip_steps": 1}),
    ],
)
def test_cached_logits_are_refused_in_another_order_than_megatrons(server, option, keys):
    with refused(r"pairs logits with rows.*allow=\[logits\]"):
        server.run(1, _with_logits, option, keys)
    assert server.run(1, _with_logits, option, keys | {"allow": ["logits"]}).rows()


def _berts(_, sizes):
    from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDataset
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder

    return BlendedMegatronDatasetBuilder(BERTMaskedWordPieceDataset, sizes, lambda: True, None).build()


def _wrapped(usual, sizes):
    return [torch.utils.data.Subset(dataset, range(8)) for dataset in usual(sizes)]


def _with_images(_, sizes):
    return [(_row(1) | {"image": torch.zeros(3)},) * size for size in sizes]


@pytest.mark.parametrize(
    ("provider", "message"),
    [(_berts, "builds a BERTMaskedWordPieceDataset"), (_wrapped, "own are unknown"), (_with_images, "'image'")],
)
def test_a_corpus_is_refused_in_a_script_with_other_rows(server, provider, message):
    with refused(rf"{message}.*allow=\[other_rows\]"):
        server.run(1, launch, RUN, {"name": "corpus"}, provider)


def test_a_corpus_takes_the_place_of_gpts_rows_whatever_makes_them_and_of_others_if_allowed(server):
    run, keys = f"{RUN} --train-iters 1", {"name": "corpus"}
    rows = server.run(1, launch, run, keys, _in_order).rows()
    assert server.run(1, launch, run, keys | {"allow": "other_rows"}, _berts).rows() == rows
    Path("list").write_text("# Megatron can't read this\n3 web\n1 code\n")
    assert server.pretrain(f"{SIZES} --train-iters 1 --data-args-path list", keys="name=corpus").rows() == rows


@pytest.mark.parametrize(
    ("ranks", "parallelism"),
    [(2, "--tensor-model-parallel-size 2"), (3, "--num-layers 3 --pipeline-model-parallel-size 3")],
    ids=["tensor", "pipeline"],
)
def test_ranks_without_a_dataset_end_with_the_cause_of_a_refused_resume(server, ranks, parallelism):
    server.pretrain(f"{RUN} {parallelism} {until(2)}", ranks, keys="")
    errors = server.refusals(ranks, launch, f"{RUN} {parallelism} --load saved --seed 7", "")
    assert ["The seed of web was 1234" in error for error in errors] == [True] * ranks


def test_they_end_too_if_a_corpus_cant_be_built_or_a_schedule_outruns_the_dataset(server):
    parallelism = "--tensor-model-parallel-size 2"
    errors = server.refusals(2, launch, f"{RUN} {parallelism} --data-path absent", {"name": "corpus"}, _in_order)
    assert ["absent" in error for error in errors] == [True] * 2
    errors = server.refusals(2, launch, f"{DATA} {parallelism} --step-batch-size-schedule 0:8 --train-iters 8", "")
    assert ["samples are used up" in error for error in errors] == [True] * 2


def _bridge_with_data_on_one_rank(*arguments):
    from megatron.bridge.training import pretrain

    def provider(sizes, config):
        datasets = usual(config)(sizes, config)
        return datasets if os.environ["RANK"] == "0" else (None, None, None)

    usual, pretrain.get_dataset_provider = pretrain.get_dataset_provider, lambda _: provider
    bridge_script.train(*arguments)


def test_bridges_ranks_all_end_at_the_start_and_at_a_resume(server):
    errors = server.refusals(2, _bridge_with_data_on_one_rank, {"skip_steps": "1-30"}, "3 web 1 code", "single")
    assert ["no new rows" in error for error in errors] == [True] * 2
    server.run(1, bridge_script.train, {}, "3 web 1 code", "single", 6)
    errors = server.refusals(2, _bridge_with_data_on_one_rank, {}, "1 web 3 code", "single")
    assert ["would come again" in error for error in errors] == [True] * 2
