"""Files from `--split-sentences`: packing joins each document again, and nothing else changes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import megasamplers as ms
from megasamplers.cli import main
from tests.support.corpora import SENTENCES, write_sentences

WHOLE = [[token for sentence in doc for token in sentence] for doc in SENTENCES]
RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/released-0.2/sentences.json").read_text())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sentences("a")


@pytest.mark.parametrize(
    "docs",
    [SENTENCES, [[], *SENTENCES, [], []], [[[1], [2, 3]], [], [[4]]]],
    ids=["3 each", "empty ones", "as many as sequences"],
)
@pytest.mark.parametrize(
    "options", [{"max_length": 32}, {"max_length": 8, "oversized": "split", "multiple": 2}], ids=str
)
def test_the_rows_are_those_of_the_whole_documents(docs, options):
    whole = [np.array([token for sentence in doc for token in sentence], int) for doc in docs]
    rows, expected = ms.PackedDataset(write_sentences("b", docs), **options), ms.PackedDataset(whole, **options)
    torch.testing.assert_close(list(rows), list(expected))
    assert [rows.spans(n, 1) for n in range(len(rows))] == [expected.spans(n, 1) for n in range(len(rows))]
    assert [rows.find(n, 1) for n in range(31)] == [expected.find(n, 1) for n in range(31)]


@pytest.mark.parametrize("split", ["8,1,1", "65,20,15", "1,1,1"])
def test_each_document_is_in_one_part_and_training_has_nothing_that_megatron_holds_out(split):
    parts = [
        [
            token
            for row in ms.Corpus.from_data_path("a", 32, split=split, part=part, packing="best_fit")
            for token in row["tokens"].tolist()
        ]
        for part in ("train", "valid", "test")
    ]
    assert [token for part in parts for token in sorted(part)] == [token for doc in WHOLE for token in doc]
    assert sum(len({token // 100 for token in part}) for part in parts) == 10
    (chunked,) = ms.Corpus.from_data_path("a", 4, split=split).sources.values()
    assert max(parts[0]) // 100 == chunked.document_range[1] // 3


@pytest.mark.parametrize(
    "docs",
    [[[doc] for doc in WHOLE], [[], *([doc] for doc in WHOLE), []], [WHOLE]],
    ids=["plain", "empty ones", "ended once"],
)
def test_a_file_of_whole_documents_keeps_its_fingerprint(docs):
    rows = ms.PackedDataset(write_sentences("b", docs), 32)
    assert rows.fingerprint == RELEASED["whole"]
    assert rows.as_saved(RELEASED["whole"]) is None


def test_chunked_rows_take_each_sentence_for_a_document():
    rows, expected = (ms.ChunkedDataset(data, 5) for data in ("a", [one for doc in SENTENCES for one in doc]))
    torch.testing.assert_close(list(rows), list(expected))
    assert rows.fingerprint == expected.fingerprint


def test_a_table_of_documents_that_goes_back_is_refused():
    Path("a.idx").write_bytes(Path("a.idx").read_bytes()[:-8] + bytes(8))
    with pytest.raises(ms.SamplerConfigError, match=r"a\.idx is damaged: its table of documents"):
        ms.PackedDataset("a", 32)


@pytest.mark.parametrize(("run", "options"), [("fits", {}), ("too long", {"oversized": "split"})])
def test_as_saved_gives_the_released_rows_for_their_fingerprint_alone(run, options):
    released = RELEASED[run]
    (rows,) = ms.build_sampler(released["config"], None, **options).corpus.sources.values()
    today, earlier = rows.fingerprint, rows.as_saved(released["fingerprint"])
    assert earlier.fingerprint == released["fingerprint"] != today == rows.fingerprint
    assert [row["tokens"].tolist() for row in earlier] == released["rows"]
    assert rows.as_saved(today) is None
    for part, change in (("options", {"seed": 1}), ("options", {"split": [0, 30]}), ("data", {"sample": "0"})):
        assert rows.as_saved(released["fingerprint"] | {part: released["fingerprint"][part] | change}) is None


@pytest.mark.parametrize("run", ["today", "fits", "too long"])
def test_the_commands_show_the_rows_that_the_run_has(run, capsys):
    def ask(*arguments):
        assert main([arguments[0], "state.json", *arguments[1:], "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    if run == "today":
        loader = ms.build_dataloader(None, RELEASED["fits"]["config"])
        docs, first, state = WHOLE, next(iter(loader))["tokens"][0].tolist(), loader.state_dict()
    else:
        docs, first, state = [one for doc in SENTENCES for one in doc], RELEASED[run]["first"], RELEASED[run]["state"]
    Path("state.json").write_text(json.dumps(state))
    spans = ask("show", "--step", "1")["ranks"][0]["sources"][0][0]["documents"]
    if run == "today":  # The file's table counts sentences, so whole documents go by their tokens, as in `exclude`.
        edges = np.cumsum([0, *map(len, docs)])
        docs = {f"{start}:{start + len(doc)}": doc for start, doc in zip(edges, docs, strict=False)}
    assert [token for span in spans for token in docs[span["document"]][span["start"] : span["stop"]]] == first
    (found,) = ask("locate", "--document", str(spans[0]["document"]))["documents"]
    assert (found["tokens"], found["seen"][0]["step"]) == (len(docs[spans[0]["document"]]), 1)


@pytest.mark.parametrize(("run", "options"), [("fits", {}), ("too long", {"oversized": "split"})])
def test_a_corpus_that_the_release_began_keeps_its_sentences_through_later_restarts(run, options):
    state, found = RELEASED[run]["state"], []
    for _ in RELEASED[run]["next"]:
        loader = ms.build_dataloader(None, RELEASED[run]["config"], **options)
        loader.load_state_dict(state)
        found.append(next(iter(loader))["tokens"][0].tolist())
        state = loader.state_dict()
    assert found == RELEASED[run]["next"]


@pytest.mark.parametrize("name", ["shuffled", "random"])
def test_so_does_any_other_sampler_and_a_load_that_fails_changes_nothing(name):
    def loader(seed=0, **options):
        rows = ms.PackedDataset("a", 13, oversized="split", **options)
        return ms.build_dataloader(rows, {"name": name, "micro_batch_size": 1, "seed": seed})

    def rest(one):
        return [batch["tokens"].tolist() for batch in one]

    first, resumed, other = loader(join_sentences=False), loader(), loader(seed=1)
    assert len(first) != len(resumed)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(ms.StateMismatchError, match="seed"):
        other.load_state_dict(first.state_dict())
    assert (rest(resumed), rest(other)) == (rest(first), rest(loader(seed=1)))
