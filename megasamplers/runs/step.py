"""The samples of one step, by rank and micro-batch."""

from __future__ import annotations

import warnings

from megasamplers._values import whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder
from megasamplers.orders.base import as_skipping
from megasamplers.remote.access import surveying
from megasamplers.runs.megatron_rows import Sample, rows_of
from megasamplers.runs.run import Report, Run
from megasamplers.runs.sources import NoFilesError
from megasamplers.runs.text import Decode
from megasamplers.sampling import dealer
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.token_budget import BudgetPlan


def describe_step(run: Run, asked: int, only_rank: int | None, decode: Decode | None) -> Report:
    """`asked` is the step's number in the trainer's log."""
    step = run.megatron.step_of(asked) if run.megatron else asked
    start, stop = run.plan.steps.span(step)
    whole(f"consumed_samples after --step {step}", stop)
    plan, cut = run.plan_at(start), as_skipping(run.plan.order)
    size = plan.layout.data_parallel_size
    if only_rank is not None and only_rank >= size:
        raise SamplerConfigError(f"--rank={only_rank}, but step {step} has data_parallel_size={size}.")
    dealt = _micro_batches(plan, start, stop, only_rank)
    if (before := run.before_takeover) and cut.uncut(start) < before.position:
        ours = before.indices_at(n for batches in dealt.values() for batch in batches for n, _ in batch)
        dealt = {rank: [[(ours[n], 0) for n, _ in batch] for batch in batches] for rank, batches in dealt.items()}
    real = [sample for batches in dealt.values() for batch in batches for sample in batch if sample[0] >= 0]
    origins, ranks = _origins(run, real, decode), []
    for rank, batches in dealt.items():
        own: Report = {"rank": rank, "micro_batches": [[n if n >= 0 else None for n, _ in batch] for batch in batches]}
        if origins is not None:
            own["sources"] = [[origins[sample] for sample in batch if sample[0] >= 0] for batch in batches]
        ranks.append(own)
    skip = [cut.uncut(start), cut.reached(stop)] if plan.epoch_end == "full" else None
    report = {"step": asked, "epoch": plan.order.epoch_at(stop - 1), "start": start, "stop": stop}
    flag = {"flag": run.megatron.flag_to_skip(plan.order, step, skip)} if run.megatron and skip else {}
    return {**report, "data_parallel_size": size, "ranks": ranks, "skip_samples": skip, **flag}


def _micro_batches(plan: Plan, start: int, stop: int, only_rank: int | None) -> dict[int, list[list[Sample]]]:
    """By rank. A negative index is padding."""

    def dealt(share: range) -> list[list[Sample]]:
        return [[*zip(one.indices, one.epochs, strict=True)] for one in dealer.batches(plan, share, start, stop)]

    layout, size = plan.layout, plan.layout.micro_batch_size
    ranks = range(layout.data_parallel_size) if only_rank is None else [only_rank]
    if only_rank is None and not isinstance(plan, BudgetPlan) and stop - start == plan.steps.size_at(start):
        # All seats at once, because a layout may have to work out the whole step to give any.
        seats = [sample for batch in dealt(range(layout.round)) for sample in batch]
        in_turn = [seats[first : first + size] for first in range(0, len(seats), size)]
        return {rank: in_turn[rank :: len(ranks)] for rank in ranks}
    return {
        rank: [micro for batch in dealt(layout.share(rank)) for micro in plan.micro_batches_of(batch) if micro]
        for rank in ranks
    }


def _origins(run: Run, samples: list[Sample], decode: Decode | None) -> dict[Sample, Report] | None:
    """None if the run knows only indices."""
    if run.shards:
        return _corpus_rows(run, samples, decode)
    if run.megatron and decode:  # Only on request, because it takes as long as Megatron's start.
        with surveying(run.setting.access):
            return rows_of(run.megatron.record, run.plan.order, run.setting.cache, samples, decode)
    return {sample: run.origin(sample[0]) for sample in samples} if isinstance(run.core, BlendedOrder) else None


def _corpus_rows(run: Run, samples: list[Sample], decode: Decode | None) -> dict[Sample, Report]:
    found, missing = {}, []
    for index, epoch in samples:
        shard = run.shard_of(index)[0]
        row: Report = {**run.origin(index), "epoch": epoch, "documents": None}
        found[index, epoch] = row
        try:
            row["documents"] = [
                {"document": document, "start": start - begin, "stop": stop - begin}
                | shard.marks(begin, start, stop)
                | ({"text": decode(shard.file.stored([(start, stop)]))} if decode else {})
                for document, begin, start, stop in shard.pieces(run.recipe_of(index, epoch), epoch)
            ]
        except NoFilesError as error:
            missing.append(str(error))
    if missing:
        warnings.warn(f"Some documents can't be shown. {missing[0]}", stacklevel=1)
    return found
