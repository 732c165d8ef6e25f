"""What the launcher of release 0.2 saved, put in a new checkpoint, and the rows that the release gave afterwards."""

import json

import pytest
import torch

from tests.support import bridge_script
from tests.support.megatron_jobs import CYCLIC, RUN, until
from tests.support.peers import ROOT

pytestmark = pytest.mark.usefixtures("token_files")


def released(name):
    return json.loads((ROOT / f"tests/fixtures/released-0.2/megatron-{name}.json").read_text())


def put_record(path, record):
    checkpoint = torch.load(path, weights_only=False)
    checkpoint["args"].megasamplers = record
    torch.save(checkpoint, path)


@pytest.mark.parametrize(
    ("name", "run", "keys"),
    [
        ("cyclic", CYCLIC, "skip_steps=3"),  # It began on two ranks.
        ("corpus", f"{RUN} --data-path 1 web 2 code 1 math", "name=corpus"),  # It had RUN's mix for three iterations.
    ],
    ids=["cyclic", "corpus"],
)
def test_a_job_goes_on_with_the_rows_that_the_release_gave(server, name, run, keys):
    saved = released(name)
    server.pretrain(f"{run} {until(5)}")
    server.run(1, put_record, "saved/iter_0000005/mp_rank_00/model_optim_rng.pt", saved["record"])
    rows = server.pretrain(f"{run} --load saved", keys=keys).rows()
    assert rows == {int(iteration): step for iteration, step in saved["rows"].items()} and len(rows) == 7


def test_a_job_of_bridges_batch_type_goes_on_with_whole_steps(server):
    def run(stop):
        return server.run(1, bridge_script.train, {"name": "shuffled"}, "3 web 1 code", "batch", stop, 4, (4, 16))

    whole = run(None).rows()
    run(2)
    state = {"dataloader_state_dict": released("bridge-batch")["record"]}
    torch.save(state, "saved/energon/iter_0000002/train_dataloader_dprank000.pt")
    assert run(None).rows() == {3: whole[3], 4: whole[4]}
