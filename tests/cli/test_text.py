"""show --tokenizer, with a real tokenizer."""

import sys

import numpy as np
import pytest
from tokenizers import Tokenizer

import megasamplers as ms
from tests.support.corpora import write_pair

GPT2 = "openai-community/gpt2"
TEXTS = ["The loss went up.<|endoftext|>", "Grüße, 世界\nand a line", "\x1b[2J\x1b]0;title\x07\r\x9b\u202e\x7f"]
RUN = ["name=corpus", "data_path=web", "seq_length=64", "packing=best_fit", "micro_batch_size=1", "--step", 1]


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer.from_pretrained(GPT2)


@pytest.fixture(autouse=True)
def web(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pair("web", [np.array(gpt2.encode(text).ids) for text in TEXTS])
    gpt2.save("tokenizer.json")


@pytest.mark.parametrize("name", [GPT2, "tokenizer.json", "."])
def test_the_text_comes_back_whole(name, ask):
    ((row,),) = ask("show", *RUN, "--tokenizer", name)["ranks"][0]["sources"]
    assert [piece["text"] for piece in row["documents"]] == TEXTS


def test_text_cannot_steer_the_terminal_and_stays_readable(ask):
    for form in ([], ["--json"]):
        output = ask("show", *RUN, "--tokenizer", ".", *form, text=True)
        assert output.replace("\n", "").isprintable()
    lines = ask("show", *RUN, "--tokenizer", ".", text=True).splitlines()
    assert len(lines) == 6 and lines[3].endswith(r"'Grüße, 世界\nand a line'") and r"'\x1b[2J" in lines[4]


def test_a_chunked_row_has_the_text_that_the_model_got(gpt2, ask):
    config = {"name": "corpus", "data_path": "web", "seq_length": 4, "micro_batch_size": 1}
    settings = [f"{key}={value}" for key, value in config.items()]
    for step in ms.build_dataloader(None, config).global_batches(steps=3):
        ((row,),) = ask("show", *settings, "--step", step.step, "--tokenizer", ".")["ranks"][0]["sources"]
        (batch,) = step.micro_batches
        tokens = [*batch["tokens"][0].tolist(), batch["labels"][0, -1].item()]
        assert "".join(piece["text"] for piece in row["documents"]) == gpt2.decode(tokens, skip_special_tokens=False)


def test_tokens_of_another_vocabulary_are_not_dropped_in_silence(ask):
    write_pair("web", [np.array([464, 60_000, 60_001])])
    assert "'The'" in ask("show", *RUN, "--tokenizer", ".", text=True)
    assert ask.warnings.count("token 60000, but '.' has only 50,257") == 1


def test_bad_input(ask, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    for name in ("empty", "web.bin", "./nothing", "not a name"):
        assert "Give a tokenizer.json" in ask("show", *RUN, "--tokenizer", name, code=2)
    indices = ["name=shuffled", "total_samples=9", "micro_batch_size=1", "--step", 1]
    assert "sampler is corpus" in ask("show", *indices, "--tokenizer", ".", code=2)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert 'extra "text"' in ask("show", *RUN, "--tokenizer", ".", code=2)
