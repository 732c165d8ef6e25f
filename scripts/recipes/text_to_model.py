"""From text to a small language model that survives SIGKILL, on a CPU. docs/tutorial.md walks through it.

    python text_to_model.py text
    megasamplers tokenize text --tokenizer openai-community/gpt2 --output data
    python text_to_model.py train --ranks 2 --die-after 12
    python text_to_model.py train --ranks 1

Files go to the working directory.
"""

import argparse
import inspect
import json
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import yaml
from torch import nn

from megasamplers import SamplerConfigError, build_dataloader

VOCABULARY = 50_257  # GPT-2's.
STEPS, CHECKPOINT_EVERY, WIDTH = 30, 5, 16


def texts():
    """Each source's documents. `scraped` is what a crawl brings in: Cyrillic, read in the wrong encoding."""
    rng = random.Random(0)
    words = ["".join(rng.choices("бвгджзийклмп", k=6)).encode().decode("latin-1") for _ in range(400)]
    return {
        "manual": list(topics.values()),
        "code": [inspect.getsource(module) for module in (argparse, inspect, random, tempfile)],
        "scraped": [" ".join(words[start : start + 20]) for start in range(0, len(words), 20)],
    }


def write_text():
    Path("text").mkdir(exist_ok=True)
    for name, documents in texts().items():
        lines = (json.dumps({"text": " ".join(text.split())}) + "\n" for text in documents)
        Path(f"text/{name}.jsonl").write_text("".join(lines))
        print(f"Wrote text/{name}.jsonl")


class Model(nn.Module):
    """One transformer layer. It has no dropout, so that the data alone decides the loss."""

    def __init__(self, seq_length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(seq_length, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        """The loss, summed over the batch's tokens."""
        hidden = self.tokens(batch["tokens"]) + self.positions(batch["position_ids"])
        hidden = self.layer(hidden, nn.Transformer.generate_square_subsequent_mask(hidden.shape[1]), is_causal=True)
        losses = nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), batch["labels"].flatten(), reduction="none"
        )
        return (losses * batch["loss_mask"].flatten()).sum()


def train(rank, options, config, meeting_place):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Other ranks add the same gradients in another order. In float32, training magnifies that rounding.
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", f"file://{meeting_place}/store", rank=rank, world_size=options.ranks)
    model = Model(config["seq_length"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    loader = build_dataloader(None, config)  # It finds its rank in the process group.

    parts, losses = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        losses = saved["losses"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    if rank == 0:
        print(f"Training from step {len(losses) + 1} with --ranks {options.ranks}", flush=True)

    parallel_model = nn.parallel.DistributedDataParallel(model)
    for step in loader.global_batches(steps=options.steps):
        tokens = step.loss_tokens()
        loss = torch.zeros(())
        for batch in step:
            share = parallel_model(batch) / tokens
            (share * options.ranks).backward()  # DDP averages over the ranks, and these are parts of a sum.
            loss += share.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        losses.append(loss.item())
        if step.step == options.die_after and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0 and (step.step % CHECKPOINT_EVERY == 0 or step.step == options.steps):
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"losses": losses}, f"{options.checkpoint}.partial")
            os.replace(f"{options.checkpoint}.partial", options.checkpoint)  # So a kill can't leave half a checkpoint.
    dist.barrier()
    dist.destroy_process_group()


def launch(options):
    """Does what torchrun would. When one rank dies, the job is over."""
    config = yaml.safe_load(options.config.read_text())
    config["data_path"] = options.data or config["data_path"]
    try:  # So that bad input fails once, and not on each rank.
        build_dataloader(None, config, data_parallel_rank=0, data_parallel_size=options.ranks)
    except SamplerConfigError as error:
        sys.exit(str(error))
    torch.optim.AdamW([torch.zeros(1)])  # Its imports are slow, and forked ranks inherit them.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.start_processes(
            train, (options, config, folder), options.ranks, join=False, start_method="fork"
        )
        job.processes[0].join()
        if job.processes[0].exitcode == -signal.SIGKILL:
            for process in job.processes:
                process.kill()
            sys.exit("Rank 0 was killed by SIGKILL")
        while not job.join():
            pass
    losses = torch.load(options.checkpoint, weights_only=True)["losses"]
    print(f"Finished step {len(losses)}. The loss went from {losses[0]:.0f} to {losses[-1]:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("text", "train"))
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--data", help="a folder of token files, in place of the config's data_path")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), help="resumed from, if it exists")
    parser.add_argument("--ranks", type=int, default=1, help="processes that share each step")
    parser.add_argument("--steps", type=int, default=STEPS, help="in the whole run")
    parser.add_argument("--die-after", type=int, metavar="STEP", help="send rank 0 SIGKILL after this step")
    arguments = parser.parse_args()
    write_text() if arguments.action == "text" else launch(arguments)
