"""`megasamplers torchtitan`: runs torchtitan's trainer, unchanged, on a corpus."""

from __future__ import annotations

import sys

from megasamplers.config.launch import split_command
from megasamplers.errors import SamplerConfigError

_HELP = """\
usage: megasamplers torchtitan [CONFIG.yaml] [KEY=VALUE ...] ARGUMENT ...

Runs torchtitan.train with those arguments, and with the config's corpus in place of its loaders. Sizes and ranks are
torchtitan's. Its checkpoints then resume on any number of ranks, and with an edited mix.

examples:
  torchrun --nproc-per-node 2 -m megasamplers torchtitan data.yaml skip_steps=41200 --module llama3 --config ..."""


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(_HELP)
        return 0
    from megasamplers.integrations.torchtitan import train

    try:
        train(*split_command(argv))
    except SamplerConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0
