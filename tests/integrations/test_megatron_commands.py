"""The commands on checkpoint folders that Megatron's real pretrain() wrote."""

import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models

from tests.support.megatron_data import VOCABULARY, write_documents
from tests.support.megatron_jobs import CYCLIC, RUN, command, until

pytestmark = pytest.mark.usefixtures("token_files")


def shown(folder, iteration):
    """The report, and the micro-batches that its text stands for. The text of a token is its number."""
    Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)})).save("tokenizer.json")
    code, output = command(f"show {folder} --step {iteration} --tokenizer tokenizer.json --json")
    assert code == 0, output
    report = json.loads(output)
    batches = [batch for rank in report["ranks"] for batch in rank["sources"]]
    words = [[" ".join(piece["text"] for piece in row["documents"]).split() for row in batch] for batch in batches]
    return report, [[[*map(int, row[:-1])] for row in batch] for batch in words]


@pytest.mark.parametrize(
    ("run", "first_keys", "keys"),
    [(f"{CYCLIC} --ckpt-format torch_dist", None, ""), (RUN, "", ""), (RUN, "name=corpus", "name=corpus")],
    ids=["stock", "launcher", "corpus"],
)
def test_one_command_gives_an_iterations_text_and_the_key_that_skips_it(server, monkeypatch, run, first_keys, keys):
    first = server.pretrain(f"{run} --save saved --save-interval 4 --exit-interval 8", keys=first_keys)
    report, batches = shown("saved", 6)
    assert batches == first.seen()[6] == shown("saved/iter_0000004", 6)[1]
    index = report["ranks"][0]["micro_batches"][1][0]
    (seen,) = json.loads(command(f"locate saved {index} --json")[1])["samples"][0]["seen"]
    assert (seen["step"], seen["micro_batch"]) == (6, 1)
    plan = json.loads(command("plan saved --json")[1])
    assert (plan["steps_done"], plan["steps"]) == (8, 12)

    Path("saved/latest_checkpointed_iteration.txt").write_text("4")
    second = server.pretrain(f"{run} {until(12)}", keys=f"{keys} {report['flag']}")
    assert [second.rows()[n] for n in (5, 6, 7)] == [first.rows()[n] for n in (5, 7, 8)]
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    report, batches = shown("../saved", 12)
    assert (batches, report["flag"]) == (second.seen()[12], "'skip_samples=[[40,48],[96,104]]'")
    if not keys:
        write_documents("../web", range(1000))
        assert "holds other data" in command("show ../saved --step 12 --tokenizer tokenizer.json")[1]


class _Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("file", ["mp_rank_00/model_optim_rng.pt", "common.pt"])
def test_nothing_in_a_checkpoint_is_run_and_a_damaged_one_gets_one_line(file):
    def save(**changes):
        sizes = {"micro_batch_size": 2, "global_batch_size": 8, "data_parallel_size": 2, "train_iters": 10}
        data = {"dataloader_type": "single", "data_path": ["gone"], "split": "1", "seed": 0, "seq_length": 8}
        arguments = argparse.Namespace(**sizes | data | changes, consumed_train_samples=32, trap=_Trap())
        Path("saved", file).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"args": arguments, "iteration": 4}, f"saved/{file}")

    def refusal():
        code, output = command("show saved --step 5")
        assert code == 2 and output.startswith("error: ")
        return output

    save()
    assert "32, 33" in command("show saved --step 5")[1] and not os.path.exists("sprung")
    save(dataloader_type="cyclic")
    assert "gone.idx" in refusal()
    save(global_batch_size=None)
    assert "damaged" in refusal()
    save(megasamplers={"state": 1})
    assert "damaged" in refusal()
    os.truncate(f"saved/{file}", 100)
    assert "damaged" in refusal()
    shutil.rmtree("saved")
    os.mkdir("saved")
    assert "is not a checkpoint of Megatron" in refusal()
