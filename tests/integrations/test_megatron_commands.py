"""The commands before and after name=corpus takes a job over. What reached the model says what is right."""

import json
import shutil
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

import megasamplers as ms
from tests.support.megatron_data import SOURCES
from tests.support.megatron_jobs import RUN, command, joined, until

pytestmark = pytest.mark.usefixtures("token_files")


def ask(line, code=0):
    status, output = command(f"{line} --json")
    assert status == code, output
    return json.loads(output[output.index("{") :])


def shown(run, step):
    """Each row's tokens, with the label that ends each stretch."""
    rows = chain(*chain(*(rank["sources"] for rank in ask(f"show {run} --step {step}")["ranks"])))
    return sorted(
        [
            token
            for one in row["documents"]
            for token in ms.IndexedDocuments(row["shard"])[one["document"]][one["start"] : one["stop"]].tolist()
        ]
        for row in rows
    )


def with_labels(jobs):
    def row(tokens, labels):
        pairs = zip(tokens, labels, [*tokens[1:], None], strict=True)
        return [n for token, label, following in pairs for n in ([token] if label == following else [token, label])]

    return {
        step: sorted(map(row, chain(*batches), chain(*job.seen("labels")[step])))
        for job in jobs
        for step, batches in job.seen().items()
    }


@pytest.mark.parametrize("keys", [None, "skip_steps=2"], ids=["stock", "launcher"])
def test_what_the_commands_say_of_a_takeover_at_another_length_is_what_happens(server, keys):
    run, corpus = f"{RUN} --max-position-embeddings 12 --train-iters 20", f"name=corpus {keys or ''}"
    first = server.pretrain(f"{run} {until(4)}", 2, keys=keys)
    shutil.copytree("saved", "before")
    if keys:
        shutil.rmtree("web")  # Megatron's tables.
    files = sorted(Path().rglob("*"))
    planned = f"{corpus} 'data_path=1 web 3 code' seq_length=12 data_parallel_size=1 --state before"
    assert ask(f"check-resume {planned}", 1)["state"]["must_choose"] == ["web", "code"]
    assert "made in another way" in ask(f"check-resume {planned} split=9,1,0", 1)["state"]["refused"]
    assert "The takeover is safe" in command(f"check-resume before {corpus}")[1]
    planned += " longer_rows=join"
    said, foreseen = ask(f"check-resume {planned}")["state"], {step: shown(planned, step) for step in range(1, 9)}
    assert sorted(Path().rglob("*")) == files

    second = server.pretrain(
        f"{run} --data-path 1 web 3 code --seq-length 12 {until(8)}", keys=f"{corpus} longer_rows=join"
    )
    loaded = with_labels([first, second])
    assert foreseen == loaded == {step: shown("saved", step) for step in loaded}
    assert said["takeover"] in second.output and [one["in_one_piece"] < 0.2 for one in said["left"]] == [True, True]
    for steps in (3, 8):
        tokens = chain(*chain(*(rows for step, rows in joined(first, second).items() if step <= steps)))
        given = Counter("web" if token in SOURCES["web"] else "code" for token in tokens)
        plan = ask(f"plan saved --steps {steps} --plot plan.svg")
        assert {one["name"]: one["tokens_drawn"] for one in plan["sources"]} == given
    for name in ("web", "code"):
        (found,) = ask(f"locate saved --steps 8 --shard {name} --tokens 100:900 --limit 999")["documents"]
        own = SOURCES[name][100:900]
        assert sorted((at["step"], n) for at in found["seen"] for n in own[at["start"] : at["stop"]]) == sorted(
            (step, n) for step, rows in loaded.items() for n in chain(*rows) if n in own
        )
    rank = ask("show saved --step 3 --rank 1")["ranks"][0]
    (at,) = ask(f"locate saved {rank['micro_batches'][1][0]}")["samples"][0]["seen"]
    assert (at["step"], at["rank"], at["micro_batch"]) == (3, 1, 1)
    piece = rank["sources"][1][0]["documents"][0]
    document = ms.IndexedDocuments(rank["sources"][1][0]["shard"])[piece["document"]]
    assert document[piece["start"]] == first.seen()[3][3][0][0]
    assert ask(f"check-resume saved {corpus} --to seq_length=6")["state"]["seq_length"] == 6


def test_the_commands_read_a_file_as_the_launcher_does(server):
    """It has no seed, which is then 0 and not Megatron's, and it has keys that only a launcher uses."""
    Path("data.yaml").write_text("name: corpus\nsources: {web: web, code: code}\nseed:\nallow: [logits]\nstrict: true")
    server.pretrain(f"{RUN} {until(2)}")
    foreseen = {step: shown("data.yaml --state saved", step) for step in (3, 4)}
    assert foreseen == with_labels([server.pretrain(f"{RUN} {until(4)}", keys="data.yaml")])
    assert ask("check-resume data.yaml --state saved")["safe"]
    assert ask("plan data.yaml seq_length=8 micro_batch_size=2 --steps 3")["steps"] == 3


def test_check_resume_gives_the_reason_why_a_job_cannot_be_taken_over(server):
    server.pretrain(f"{RUN} --dataloader-type cyclic {until(2)}")
    status, output = command("check-resume saved name=corpus")
    assert status == 1 and "only single reads each file in order" in output
    server.pretrain(f"{RUN} --save single --exit-interval 2")
    for suffix in (".bin", ".idx"):
        Path(f"web{suffix}").rename(f"moved{suffix}")
    run = "check-resume single name=corpus 'data_path=1 moved 1 math'"
    assert "Give original_data_path" in ask(run, 1)["state"]["refused"]
    assert "added ['math']" in ask(f"{run} 'original_data_path=3 moved 1 code'")["state"]["edits"]
