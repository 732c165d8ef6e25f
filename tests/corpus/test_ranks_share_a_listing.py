"""Two real gloo ranks, and the one listing that they must train on."""

import pytest
import torch.distributed as dist

import megasamplers as ms
from megasamplers.documents import storage
from tests.support.edited_folder import TOKENS, Folder
from tests.support.processes import run_ranks
from tests.support.shards import write_shard


def loader_over(folder):
    keys = {"name": "corpus", "sources": {"web": folder.path}, "seq_length": 4, "micro_batch_size": 2}
    return ms.build_dataloader(None, keys)


def refusal(attempt):
    try:
        attempt()
    except ms.SamplerConfigError as error:
        return str(error)
    return None


def test_one_rank_opens_the_files_and_the_other_takes_its_listing_even_if_a_shard_has_come(tmp_path):
    folder = Folder(tmp_path)

    def main(rank):
        opened, glimpse = [], storage.glimpse
        storage.glimpse = lambda path: opened.append(path) or glimpse(path)
        if rank == 1:
            dist.barrier()
            write_shard(tmp_path / "late", [range(200, 300)])
        loader = loader_over(folder)
        if rank == 0:
            dist.barrier()
        return len(opened), [token for batch in loader for token in batch["tokens"].flatten().tolist()]

    opened, tokens = zip(*run_ranks(2, main, timeout=30), strict=True)
    assert opened == (2, 0)
    assert len({*tokens[0], *tokens[1]} & {*TOKENS["a"], *TOKENS["b"]}) == 96


@pytest.mark.parametrize("reader", [0, 1])
def test_a_rank_that_never_builds_the_corpus_blocks_nobody(tmp_path, reader):
    folder = Folder(tmp_path)
    counts = run_ranks(2, lambda rank: len(list(loader_over(folder))) if rank == reader else None, timeout=30)
    assert counts[reader] == 6


def test_an_error_in_the_listing_reaches_both_and_is_not_kept_for_the_next(tmp_path):
    folder, damaged = Folder(tmp_path), tmp_path / "damaged.npy"
    damaged.write_bytes((tmp_path / "a.npy").read_bytes()[:-10])

    def main(rank):
        error = refusal(lambda: loader_over(folder))
        dist.barrier()
        damaged.unlink(missing_ok=True)
        return error, len(loader_over(folder).dataset)

    first, second = run_ranks(2, main, timeout=30)
    assert first == second and "damaged.npy" in first[0] and first[1] == 24


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("before_the_group", [False, True])
def test_ranks_that_listed_for_themselves_are_refused_at_the_first_batch_if_they_differ(
    tmp_path, before_the_group, edited
):
    """The folders have as many rows either way. The first rank to begin can't know, and its job ends with the other."""
    folders = [Folder(tmp_path / "web")]
    folders.append(folders[0] if before_the_group else Folder(tmp_path / "copy"))
    early = [loader_over(folders[0])]
    if edited:
        folders[1].edit()
    early.append(loader_over(folders[1]))

    def main(rank):
        loader = early[rank] if before_the_group else loader_over(folders[rank])
        return refusal(lambda: next(iter(loader)))

    errors = [error for error in run_ranks(2, main, timeout=30) if error]
    assert len(errors) == edited and all("listed different shards" in error for error in errors)
