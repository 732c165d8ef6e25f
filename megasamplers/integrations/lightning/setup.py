"""How a Trainer's settings, which count batches, translate into the sampler's steps, and when they can't."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from megasamplers._lightning_parts import sampler_of
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.lightning.loaders import training_loaders
from megasamplers.integrations.lightning.loop import accumulates
from megasamplers.loading.loader import ResumableLoader
from megasamplers.ranks import find_ranks
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of
from megasamplers.sampling.token_budget import BudgetPlan


def epoch_lengths(trainer: Any, sampler: Sampler, start: int, epoch: int = 0) -> Iterator[int | None]:
    """The steps in each of the Trainer's epochs, from `epoch` at position `start` on. None is one that never ends.

    An epoch is the rest of a pass, or else `limit_train_batches` long wherever the passes end.
    """
    plan = control_of(sampler).plan
    steps, loads = plan.steps, plan.batches_in_step()
    limit = trainer.limit_train_batches * (loads if trainer.fast_dev_run else 1)
    while True:
        first, last = steps.count(start), steps.count(plan.pass_stop(start))
        whole_pass = last - steps.count(plan.order.epoch_start(plan.pass_epoch(start)))
        if isinstance(limit, float) and control_of(sampler, planned=False).endless:
            yield None
            return
        if isinstance(limit, float) and limit < 1:
            length = max(int(whole_pass * limit), 1)
        elif isinstance(limit, float) or (
            limit > whole_pass * loads and not control_of(sampler, planned=False).endless
        ):
            if epoch and _is_left_over(plan, start):  # It mustn't take the place of a whole epoch.
                last = steps.count(plan.pass_stop(steps.after(last)))
            length = last - first if isinstance(limit, float) else min(last - first, limit // loads)
        elif limit % loads:
            raise SamplerConfigError(
                f"limit_train_batches={limit} would end an epoch inside a step, which has {loads} batches.\n"
                f"Set it to a multiple of {loads}, such as {limit + -limit % loads}."
            )
        else:
            length = limit // loads
        yield length
        start, epoch = steps.after(first + length), epoch + 1


def _is_left_over(plan: Plan, start: int) -> bool:
    """Whether the pass from `start` is only what an epoch left over, which at a smaller size makes steps of its own."""
    if not start or plan.order.epoch_at(start - 1) != plan.pass_epoch(start):
        return False
    steps = getattr(plan.steps, "in_batches", plan.steps)  # A token budget's sizes count batches.
    begin, end = (steps.after(plan.steps.count(position)) for position in (start, plan.pass_stop(start)))
    return end - begin < steps.size_at(begin - 1)


def derived_accumulation(trainer: Any, loader: Any) -> int:
    """What to put in place of `accumulate_grad_batches=1`. It is 1 if the user has set it, or the model accumulates."""
    if trainer.accumulate_grad_batches > 1 or sampler_of(loader) is None or not accumulates(trainer):
        return 1
    return control_of(sampler_of(loader)).plan.batches_in_step()


def only_loader(trainer: Any) -> Any:
    """The Trainer's loader, if there is just one and its sampler has a position."""
    loaders = training_loaders(trainer)
    if len(loaders) != 1 or (sampler := sampler_of(loaders[0])) is None:
        raise SamplerConfigError(
            f"train_dataloader() gave a {type(trainer.train_dataloader).__name__}, whose position can't be known.\n"
            "Return one loader, with one of our samplers as its batch_sampler. To mix datasets, give it a BlendedOrder."
        )
    if control_of(sampler, planned=False).from_zero:
        raise SamplerConfigError(
            f"The training loader's {type(sampler).__name__} is for evaluation: it always starts at 0, so it can't "
            "resume.\nTrain with a PretrainingSampler."
        )
    return loaders[0]


def steerable_loader(trainer: Any) -> ResumableLoader:
    """The Trainer's loader, if its steps can be made the sampler's. Every process must call this."""
    only_loader(trainer)
    if not isinstance(loader := trainer.train_dataloader, ResumableLoader):
        raise SamplerConfigError(
            f"train_dataloader() gave a {type(loader).__name__}, which SamplerCheckpoint can't read step by step.\n"
            "Return a ResumableLoader or a plain DataLoader."
        )
    if trainer.overfit_batches:
        raise SamplerConfigError(
            f"overfit_batches={trainer.overfit_batches} expects the same batches in every epoch, but the sampler goes "
            "on.\nSet overfit_batches=0, and train on a Subset."
        )
    check_ranks(trainer, loader.batch_sampler)
    return loader


def check_ranks(trainer: Any, sampler: Sampler) -> None:
    """Raises on every process unless the sampler divides the data as the strategy averages the gradients."""
    found = find_ranks(None, None) if trainer.world_size > 1 else None
    if found and "Megatron" in found.source:
        rank, size = found.rank, found.size
    else:
        replicas = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        rank, size = replicas["rank"], replicas["num_replicas"]
    agrees = (sampler.data_parallel_rank, sampler.data_parallel_size) == (rank, size)
    if not trainer.strategy.reduce_boolean_decision(agrees, all=True):
        raise SamplerConfigError(
            f"The sampler and the Trainer disagree about the ranks on some process. Here the sampler has "
            f"data_parallel_rank={sampler.data_parallel_rank} and data_parallel_size={sampler.data_parallel_size}, "
            f"and the Trainer has rank {rank} of {size}.\nGive the sampler the Trainer's values, or leave both as None."
        )


def accumulation_error(trainer: Any, plan: Plan, needed: int) -> SamplerConfigError:
    given, layout = trainer.accumulate_grad_batches, plan.layout
    if isinstance(plan, BudgetPlan):
        reason = f"a step of this token budget has {needed} on each rank"
        other = f"give the sampler batches_per_step={given * layout.round}"
    elif layout.whole_steps:
        reason, other = "each batch of this sampler is a rank's share of a whole step", "make the batches larger"
    else:
        reason = (
            f"global_batch_size={needed * layout.round} takes {needed} micro-batches of {layout.micro_batch_size} on "
            f"each of {layout.data_parallel_size} ranks"
        )
        other = f"give the sampler global_batch_size={given * layout.round}"
    return SamplerConfigError(
        f"accumulate_grad_batches={given}, but {reason}.\nSet accumulate_grad_batches={needed}, or {other}."
    )
