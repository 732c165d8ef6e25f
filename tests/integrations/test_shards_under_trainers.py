"""Each real trainer stops, loses a shard and gains one, and goes on. The judge is what reaches its model."""

import mmap
import os
from itertools import chain, islice
from pathlib import Path

import pytest
from hydra import compose, initialize
from omegaconf import OmegaConf

import megasamplers as ms
from tests.support.edited_folder import Folder
from tests.support.megatron_data import VOCABULARY, write_documents
from tests.support.megatron_jobs import joined, launch, until

SIZES = {"micro_batch_size": 2, "global_batch_size": 8}
LONGER = {"seq_length": 8, "longer_rows": "join"}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "web")


def config(folder, **keys):
    return {"name": "corpus", "sources": {"web": folder.path}, "seq_length": 4, **SIZES, **keys}


def as_indexed(batch):
    x = batch["tokens"][:, :3].double() / 100
    return {"index": batch["tokens"].flatten(), "x": x, "y": x[:, 0]}


def lightning_fit(keys, explicit, checkpoint=None, save=None, **options):
    from tests.support import training as t

    class Model(t.Model):
        def loss(self, batch):
            return super().loss(as_indexed(batch))

    case = t.Case(options)
    trainer = case.make_trainer([t.SamplerCheckpoint()] * explicit)
    trainer.fit(model := Model(case), ms.build_dataloader(None, keys), ckpt_path=checkpoint)
    if save:
        trainer.save_checkpoint(save)
    return t.result_of(model, trainer).stream()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("explicit", [False, True])
def test_lightning_goes_on_from_state_and_from_a_count_only_if_unedited(folder, tmp_path, explicit, workers):
    import torch

    saved, bare, keys = tmp_path / "saved.ckpt", tmp_path / "bare.ckpt", config(folder, num_workers=workers)
    before = lightning_fit(keys, explicit, save=saved, max_steps=2)
    checkpoint = torch.load(saved, weights_only=False) | {"callbacks": {}}
    checkpoint["loops"]["fit_loop"]["state_dict"] = {}
    torch.save(checkpoint, bare)
    for given in (0, 16):
        with pytest.raises(ms.SamplerConfigError, match="consumed_samples=16 alone"):
            lightning_fit(keys | {"consumed_samples": given}, explicit, bare, max_steps=3)
    assert len({*before, *lightning_fit(keys | {"unedited": True}, explicit, bare, max_steps=3)}) == 96

    folder.edit()
    folder.check(before, lightning_fit(keys | {"consumed_samples": 16}, explicit, saved, max_steps=4))
    with pytest.warns(UserWarning, match="max_epochs=1 no longer counts passes"):
        assert len(lightning_fit(keys, explicit, saved, max_epochs=1)) == 32
    # Left to itself, Lightning ends a step early where one of its epochs does.
    assert len({*before, *lightning_fit(keys | LONGER, explicit, saved, max_steps=3 if explicit else 4)}) == 128


def test_nemo_goes_on_with_sources_from_hydras_group_and_masks_with_its_tokenizer(folder, tmp_path):
    from tests.support import nemo_models as n

    class Model(n.Model):
        build_dataset, tokenizer = n.SamplerDataMixin.build_dataset, OmegaConf.create({"eos_id": 999})

        def loss(self, batch):
            return super().loss(as_indexed(batch))

        def setup_validation_data(self, config):
            pass

    def fit(*overrides, **options):
        keys = [f"sources={{web:{folder.path}}}", "stages={1K:{web:1}}", "train_tokens=2K", *overrides]
        with initialize(version_base="1.3"):
            sampler = compose(overrides=["+sampler=corpus", *(f"sampler.{key}" for key in keys)]).sampler
        data = {"data_prefix": "???", "seq_length": 4, "sampler": OmegaConf.to_container(sampler)}
        return n.fit({"data": data, **SIZES}, model=Model, accumulate=1, **options).stream()

    before = fit(folder=tmp_path / "run", crash_after=2, max_steps=4)
    folder.edit()
    folder.check(before, fit(folder=tmp_path / "run", max_steps=4))
    masked = fit(f"exclude={{{folder.path}/b.npy:['0:10']}}", max_steps=3)
    assert masked.count(999) == 10 and min(masked) == 60


def test_the_trainer_goes_on_by_steps_and_refuses_epochs_and_a_bare_count(folder, tmp_path):
    from tests.support import fine_tuning as f

    def fit(checkpoint=None, max_steps=4, **keys):
        def main():
            arguments = f.arguments(tmp_path, max_steps=max_steps, save_steps=2)
            sampler = {"sources": {"web": folder.path}, "seq_length": 4, **keys}
            return f.result_of(f.Resumable(f.model(vocab_size=150), arguments, sampler=sampler), checkpoint)

        return [token for step in f.on_ranks(1, main).steps.values() for row in step.rows for token in row]

    before, saved = fit(max_steps=2), tmp_path / "checkpoint-2"
    folder.edit()
    folder.check(before, fit(saved, consumed_samples=16))
    folder.check(before, fit(saved, max_steps=3, **LONGER))
    with pytest.raises(AssertionError, match="num_train_epochs=3 has no meaning"):
        fit(saved, max_steps=-1)
    (saved / "sampler_state.json").unlink()
    with pytest.raises(AssertionError, match="consumed_samples=16 alone"):
        fit(saved, consumed_samples=16)


def test_a_look_at_the_first_batch_lets_no_bare_count_through(folder):
    loader = ms.build_dataloader(None, config(folder))
    batches = [batch["tokens"] for batch in islice(loader, 8)]
    for count in (0, 8):  # It has been there itself.
        loader.consumed_samples = count
        assert next(iter(loader))["tokens"].equal(batches[count // 2])
    loader.consumed_samples = 24
    with pytest.raises(ms.SamplerConfigError, match="consumed_samples=24 alone"):
        next(iter(loader))


def test_an_ordered_dataset_follows_a_loaded_state_and_refuses_rows_that_are_gone(folder):
    first = ms.build_dataloader(None, config(folder))
    before = [token for batch in islice(first, 8) for token in batch["tokens"].flatten().tolist()]
    folder.edit()
    (second := ms.build_dataloader(None, config(folder))).load_state_dict(first.state_dict())
    rows = ms.OrderedDataset(second.dataset, second.batch_sampler.order, 32)
    folder.check(before, [token for item in range(16, 32) for token in rows[item]["tokens"].tolist()])
    with pytest.raises(ms.SamplerConfigError, match="has since been removed"):
        list(rows)


# The launcher

RUN = "--global-batch-size 8 --train-iters 4 --seq-length 4 --eval-interval 2"


def _without_maps(arguments, keys):
    """As on a file system that can't map the tokens. Megatron itself maps its tables whatever it is told."""
    stock = mmap.mmap

    def refuse(descriptor, *others, **keywords):
        if descriptor >= 0 and os.readlink(f"/proc/self/fd/{descriptor}").endswith(".bin"):
            raise PermissionError("mmap")
        return stock(descriptor, *others, **keywords)

    mmap.mmap = refuse
    launch(f"{arguments} --no-mmap-bin-files", keys)


@pytest.mark.usefixtures("token_files")
def test_the_launcher_goes_on_with_folders_in_megatrons_own_arguments(server, tmp_path):
    folder = Folder(tmp_path / "train")
    Path("valid").mkdir()
    write_documents("valid/0", range(1000, 1100))
    run = f"{RUN} --train-data-path train --valid-data-path valid"
    first = server.run(1, _without_maps, f"{run} {until(2)}", "name=corpus")
    folder.edit()
    write_documents("valid/1", range(1100, 1200))
    second = server.run(2, _without_maps, f"{run} {until(4)}", "name=corpus")
    folder.check(first.tokens(), second.tokens())
    assert {*chain(*second.rows(training=False)[4])} < {*range(1000, 1200)}
    assert ["held-out shards have changed" in job.output for job in (first, second)] == [False, True]
    assert "held-out" not in server.pretrain(f"{run} --load saved --train-iters 5", keys="name=corpus").output
    # A checkpoint in Megatron's order gives only a count, which the launcher alone judges.
    server.run(1, _without_maps, f"{RUN} --data-path web --split 9,1,0 --save stock --exit-interval 2", "")
    mixed = f"{RUN} --data-path 1 web 1 train --split 1,0,0 --eval-iters 0 --load stock"
    assert [*server.run(1, _without_maps, mixed, "name=corpus strict=false").rows()] == [3, 4]


@pytest.mark.usefixtures("token_files")
def test_the_launcher_takes_sources_stages_exclude_and_a_length_in_tokens(server):
    keys = "name=corpus sources={a:web,b:[code,math]} weights={a:1} stages={64:{b:1}} train_tokens=1K max_epochs=1"
    keys += " 'exclude={web:[\"0:640\"],math:all}'"
    job = server.pretrain(f"{RUN} --split 80,10,10", keys=keys)
    early, late = ({*chain(*job.rows()[step], *job.rows()[step + 1])} for step in (1, 3))
    assert VOCABULARY - 1 in early and early - {VOCABULARY - 1} < {*range(641, 1601)} and late < {*range(1601, 2801)}
    held_out = {token for rows in joined(job, training=False).values() for token in chain(*rows)}
    assert held_out and held_out < {*range(1200, 1601)} - early
    assert "train_tokens is 250 rows, but Megatron's arguments end the run, after 32" in job.output
