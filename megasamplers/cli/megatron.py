"""`megasamplers megatron`: runs a Megatron training script, unchanged, after `install()`."""

from __future__ import annotations

import os
import runpy
import sys

from megasamplers.config.launch import split_command
from megasamplers.errors import SamplerConfigError

_HELP = """\
usage: megasamplers megatron [FILE] [KEY=VALUE ...] SCRIPT [ARGUMENT ...]

Runs a training script of Megatron-LM or Megatron Bridge as Python would. With no keys the job has Megatron's own data
and order, saves our state in its checkpoints, and refuses an edit that would repeat tokens. FILE is a config in YAML or
JSON, as for `megasamplers plan`, and the keys override it. A size in it must agree with Megatron's arguments.

examples:
  torchrun --nproc-per-node 8 -m megasamplers megatron pretrain_gpt.py --data-path ...
  torchrun --nproc-per-node 8 -m megasamplers megatron name=corpus skip_steps=41200 pretrain_gpt.py --data-path ..."""


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(_HELP)
        return 0
    try:
        script = _prepare(argv)
    except (SamplerConfigError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    runpy.run_path(script, run_name="__main__")
    return 0


def _prepare(argv: list[str]) -> str:
    settings, command = split_command(argv)
    if not command or not os.path.isfile(command[0]):
        found = f"{command[0]} is not a file" if command else "There is no script"
        raise SamplerConfigError(
            f"{found}. Give the config and keys, then the training script, and then its arguments."
        )
    # Megatron itself may lie beside the script, as it does in a checkout.
    sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(command[0]))
    from megasamplers.integrations.megatron import install

    install(settings)
    return command[0]
