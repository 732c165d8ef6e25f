"""`megasamplers rehearse`: one run left alone, one killed and resumed on other ranks, and how they differ.

settings -> scenario (corpus, or mix and sources) -> runs (launch -> rank -> trainer -> records) -> ledger, report
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import resources

_DESCRIPTION = """\
Trains a small byte-level language model twice, on CPU processes: once without a break, and once killed with
SIGKILL and resumed from its last checkpoint on other ranks. Then compares what the ranks loaded, and the weights.

Exit status: 0 if the runs agree, 1 if they don't or one of them fails, 2 for bad input."""

_EXAMPLES = """\
examples:
  megasamplers rehearse
  megasamplers rehearse sampler=shuffled sampler.seed=7 ranks=4 resume.ranks=1
  megasamplers rehearse "data.path=my corpus.txt" "sampler.rampup_batch_size=[8,8,100]"
  megasamplers rehearse resume.bare_count=true  # Shows the repeats that a count alone leads to.
  megasamplers rehearse sampler=corpus sampler.packing=best_fit sampler.layout=balanced
  megasamplers rehearse sampler=corpus "sampler.data_path=0.7 web 0.3 code" "resume.weights={web: 0.2, code: 0.8}"
  megasamplers rehearse sampler=corpus data.shards=3 "sampler.exclude={web/2: all}" "resume.exclude={web/0: all}"

samplers: random (the default), shuffled, sequential, batch, random_batch, vision, blend, token_budget, corpus

settings, with their defaults (a nested key is written resume.ranks=3):
"""


def main(arguments: Sequence[str]) -> int:
    defaults = resources.files("megasamplers.conf").joinpath("rehearse.yaml").read_text(encoding="utf-8")
    parser = argparse.ArgumentParser(
        prog="megasamplers rehearse",
        description=_DESCRIPTION,
        epilog=_EXAMPLES + defaults.partition("_self_\n")[2],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides of the settings below")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_intermixed_args(arguments)

    # Imported late, because a typo shouldn't have to wait for torch.
    from megasamplers.rehearse.settings import read_settings

    settings = read_settings(options.overrides)

    from megasamplers.rehearse.launch import RunFailedError, workspace
    from megasamplers.rehearse.runs import rehearse
    from megasamplers.rehearse.scenario import plan_scenario

    try:
        with workspace() as (folder, sleep):
            report = rehearse(plan_scenario(settings, folder), folder, sleep)
    except RunFailedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(report.as_json() if options.json else report.as_text())
    return 0 if report.agree else 1
