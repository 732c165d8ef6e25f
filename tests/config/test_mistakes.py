"""A config that is nearly right is read, or the error names the real cause."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset

import megasamplers as ms
from tests.support.peers import ROOT
from tests.support.samplers import take

LENGTHS = [1 + index % 7 for index in range(30)]
BUDGET = {"name": "token_budget", "max_tokens": 12}
SHUFFLED = {"name": "shuffled", "micro_batch_size": 2}


def blend(**keys):
    return ms.build_sampler({"name": "blend", "micro_batch_size": 4, **keys}, ConcatDataset([range(10), range(20)]))


@pytest.mark.parametrize(
    "keys",
    [
        {"weights": {"code": 1, "web": 3}},
        {"weights": {"code": 1, "web": 3}, "sizes": [10, 20]},
        {"weights": [1, "code", 3, "web"]},
        {"changes": {8: {"code": 1, "web": 3}}},
    ],
)
def test_names_that_nothing_places_are_refused(keys):
    with pytest.raises(ms.SamplerConfigError, match=r"Give sizes .* \['code', 'web'\], in that order"):
        blend(**keys)


def test_released_state_of_names_that_were_matched_by_place_loads_as_the_error_says():
    released = json.loads((ROOT / "tests/fixtures/released-0.2/blend-by-place.json").read_text())
    sampler = blend(weights={"web": 3, "code": 1}, sizes={"web": 10, "code": 20})
    sampler.load_state_dict(released["state"])
    assert take(sampler, 3) == released["next"]


@pytest.mark.parametrize(
    "keys", [{"weights": [3, 1]}, {"weights": {"code": 1, "web": 3}, "sizes": {"web": 10, "code": 20}}]
)
def test_weights_go_by_the_names_in_sizes_or_else_by_place(keys):
    assert blend(**keys).order.weights == (3, 1)


@pytest.mark.parametrize("key", ["temperature", "max_epochs", "operator", "num_layers", "train_iters"])
def test_a_key_that_is_no_slip_gets_no_guess(key):
    with pytest.raises(ms.SamplerConfigError, match=key) as error:
        ms.build_sampler({**SHUFFLED, key: 2}, 30)
    assert "Did you mean" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("L.NPY", lambda file: np.save(file, LENGTHS)),
        ("2024 lengths", lambda file: np.save(file, LENGTHS)),
        ("one.npz", lambda file: np.savez_compressed(file, LENGTHS)),
        ("two.npz", lambda file: np.savez(file, ids=np.arange(30), lengths=LENGTHS)),
        ("saved.txt", lambda file: np.savetxt(file, LENGTHS)),
        ("excel.csv", lambda file: file.write("\r\n".join(map(str, LENGTHS)).encode("utf-8-sig"))),
        ("list.json", lambda file: file.write(str(LENGTHS).encode())),
    ],
)
def test_lengths_are_read_from_a_file_by_what_it_holds(name, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open(name, "wb") as file:
        write(file)
    expected = list(ms.build_sampler(BUDGET, 30, lengths=LENGTHS))
    assert list(ms.build_sampler(BUDGET, 30, lengths=name)) == expected
    assert list(ms.build_sampler(BUDGET, 30, lengths=tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.savez(file, a=LENGTHS, b=LENGTHS), r"holds \['a', 'b'\], and none is named lengths"),
        (lambda file: file.write(b"length\n3\n4\n"), "'length' is not a number"),
        (lambda file: file.write(b"PK cut short"), "can't be read"),
        (lambda file: np.save(file, np.array([{}])), "can't be read"),
        (lambda file: torch.save(LENGTHS, file), "Give a .npy or .npz file"),
    ],
)
def test_a_file_of_other_things_is_refused(write, message, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        write(file)
    with pytest.raises(ms.SamplerConfigError, match=message):
        ms.build_sampler(BUDGET, 30, lengths=tmp_path / "file")


def test_lengths_may_name_a_hugging_face_column_and_its_streams_are_refused():
    import datasets

    dataset = datasets.Dataset.from_dict({"length": LENGTHS}).select(range(29, -1, -1))
    expected = list(ms.build_sampler(BUDGET, 30, lengths=LENGTHS[::-1]))
    assert list(ms.build_sampler(BUDGET, dataset, lengths="length")) == expected
    with pytest.raises(ms.SamplerConfigError, match="Did you mean length"):
        ms.build_sampler(BUDGET, dataset, lengths="lenght")
    with pytest.raises(ms.SamplerConfigError, match="neither a file nor a column"):
        ms.build_sampler(BUDGET, range(30), lengths="length")
    with pytest.raises(ms.SamplerConfigError, match="leave out streaming=True"):
        ms.build_sampler(SHUFFLED, dataset.to_iterable_dataset())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(30))


class SizedStream(Stream):
    def __len__(self):
        return 30


def test_a_stream_is_refused_as_one():
    for stream in (Stream(), SizedStream(), iter(LENGTHS)):
        with pytest.raises(ms.SamplerConfigError, match="is iterated and can't be indexed"):
            ms.build_dataloader(stream, SHUFFLED)
        with pytest.raises(ms.SamplerConfigError, match="is iterated and can't be indexed"):
            ms.build_sampler(SHUFFLED, stream)
