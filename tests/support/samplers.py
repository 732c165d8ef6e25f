"""Every sampler behind one signature, for the suites that all of them go through. Add new samplers here."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import megasamplers as ms
from megasamplers.compat import bridge, megatron_lm, nemo2


@dataclass(frozen=True)
class Kind:
    name: str
    factory: Callable  # (total, count, micro, step, rank, size, **extras)
    takes_any_count: bool = True  # False if a bare count past the dataset's end is refused.
    whole_steps: bool = False
    from_zero: bool = False
    rewinds: bool = False
    packed: bool = False
    short: bool = False
    padded: bool = False
    true_len: bool = True
    permutes_steps: bool = False

    def __call__(self, total=57, count=0, micro=2, step=12, rank=0, size=1, **extras):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "With drop_last=False")
            return self.factory(total, count, micro, step, rank, size, **extras)

    def group(self, size, **arguments):
        return [self(rank=rank, size=size, **arguments) for rank in range(size)]

    def __str__(self):
        return self.name


def _micro(cls, *before, **fixed):
    return lambda n, c, m, g, r, d, **more: cls(*before, n, c, m, r, d, global_batch_size=g, **fixed, **more)


def _batch(cls, **fixed):
    return lambda n, c, m, g, r, d, **more: cls(n, c, m, g, r, d, **{"drop_last": True, **fixed}, **more)


def _native(cls, first):
    def build(n, c, m, g, r, d, **more):
        ranks = {"data_parallel_rank": r, "data_parallel_size": d}
        return cls(first(n), micro_batch_size=m, global_batch_size=g, consumed_samples=c, **ranks, **more)

    return build


def _ordered(order):
    return _native(ms.PretrainingSampler, order)


def _packed(**fixed):
    def build(n, c, m, g, r, d, **more):
        lengths = [1 + index * 7 % 11 for index in range(n)]
        ranks = {"data_parallel_rank": r, "data_parallel_size": d}
        return ms.TokenBudgetSampler(lengths, max_tokens=24, seed=3, consumed_samples=c, **ranks, **fixed, **more)

    return build


def _laid_out(layout):
    build = _ordered(ms.ShuffledOrder)
    return lambda n, *sizes, **more: build(n, *sizes, layout=layout, lengths=[i * 7 % 11 for i in range(n)], **more)


def _corpus(n, c, m, g, r, d, **more):
    corpus = ms.Corpus({"a": range(n - 9), "b": range(4), "c": range(5)}, {"a": 6, "b": 1, "c": 3})
    config = {"name": "corpus", "changes": {30: {"a": 1, "c": 2}}, "micro_batch_size": m, "global_batch_size": g}
    return ms.build_sampler(config, corpus, consumed_samples=c, data_parallel_rank=r, data_parallel_size=d, **more)


def _blend(n):
    orders = [ms.ShuffledOrder(n - 9, seed=1), ms.SequentialOrder(4), ms.RandpermOrder(5)]
    return ms.BlendedOrder(orders, [0.6, 0.1, 0.3], {30: [1, 0, 2]})


PADDED = {"drop_last": False, "pad_samples_to_global_batch_size": True}
ONE_EPOCH = {"takes_any_count": False, "rewinds": True}
KINDS = [
    Kind("sequential order", _ordered(ms.SequentialOrder)),
    Kind("bucketed order", _ordered(lambda n: ms.BucketedOrder(n, 4, seed=5))),
    Kind("randperm order", _ordered(ms.RandpermOrder)),
    Kind("shuffled order", _ordered(lambda n: ms.ShuffledOrder(n, seed=2))),
    Kind("block-shuffled order", _ordered(lambda n: ms.ShuffledOrder(n, block_size=5))),
    Kind("blended order", _ordered(_blend)),
    Kind("skipping order", _ordered(lambda n: ms.ShuffledOrder(n).skipping([(3, 8), (50, 61)]))),
    Kind("mixed layout", _laid_out("mixed"), permutes_steps=True),
    Kind("balanced layout", _laid_out("balanced"), permutes_steps=True),
    Kind("corpus", _corpus, permutes_steps=True),
    Kind("evaluation", _native(ms.EvaluationSampler, int), from_zero=True, padded=True),
    Kind("token budget", _packed(), packed=True, whole_steps=True),
    Kind("token budget in steps", _packed(batches_per_step=6, skip_steps=[4, 7]), packed=True),
    Kind(
        "token evaluation in steps",
        _packed(batches_per_step=6, evaluation=True),
        packed=True,
        from_zero=True,
        padded=True,
    ),
    Kind("token evaluation", _packed(evaluation=True), packed=True, whole_steps=True, from_zero=True, padded=True),
    Kind("nemo sequential", _micro(ms.MegatronPretrainingSampler), rewinds=True),
    Kind("nemo short", _micro(ms.MegatronPretrainingSampler, drop_last=False), rewinds=True, short=True),
    Kind("nemo padded", _micro(ms.MegatronPretrainingSampler, **PADDED), rewinds=True, padded=True),
    Kind("nemo core padded", _micro(ms.MegatronCorePretrainingSampler, **PADDED), rewinds=True, padded=True),
    Kind("nemo random", _micro(ms.MegatronPretrainingRandomSampler, seed=7)),
    Kind("nemo random with skips", _micro(ms.MegatronPretrainingRandomSampler, skip_samples=[(12, 24), (70, 75)])),
    Kind("vision sharded", _micro(ms.MegatronVisionPretrainingRandomSampler, None, data_sharding=True)),
    Kind("vision unsharded", _micro(ms.MegatronVisionPretrainingRandomSampler, None, data_sharding=False)),
    Kind("nemo batch", _batch(ms.MegatronPretrainingBatchSampler), whole_steps=True, rewinds=True),
    Kind(
        "nemo batch padded",
        _batch(ms.MegatronPretrainingBatchSampler, **PADDED),
        whole_steps=True,
        rewinds=True,
        padded=True,
    ),
    Kind("nemo random batch", _batch(ms.MegatronPretrainingRandomBatchSampler, seed=1), whole_steps=True),
    Kind("nemo2 sequential", _micro(nemo2.MegatronPretrainingSampler), **ONE_EPOCH, true_len=False),
    Kind("nemo2 random", _micro(nemo2.MegatronPretrainingRandomSampler)),
    Kind("megatron sequential", _micro(megatron_lm.MegatronPretrainingSampler), **ONE_EPOCH),
    Kind("megatron hybrid", _batch(megatron_lm.HybridCPMegatronPretrainingSampler), **ONE_EPOCH, whole_steps=True),
    Kind("megatron sharded", _micro(megatron_lm.MegatronPretrainingRandomSampler, None, data_sharding=True)),
    Kind("megatron unsharded", _micro(megatron_lm.MegatronPretrainingRandomSampler, None, data_sharding=False)),
    Kind("bridge batch", _batch(bridge.MegatronPretrainingBatchSampler, seed=4), whole_steps=True),
    Kind(
        "bridge padded", _batch(bridge.MegatronPretrainingBatchSampler, seed=4, **PADDED), whole_steps=True, padded=True
    ),
    Kind(
        "bridge short",
        _batch(bridge.MegatronPretrainingBatchSampler, seed=4, drop_last=False),
        whole_steps=True,
        short=True,
    ),
]
TRAINING = [kind for kind in KINDS if not kind.from_zero]


def forever(iterable):
    while True:
        yield from iterable


def take(iterable, count):
    return list(islice(forever(iterable), count))


def real(batch):
    return [index for index in batch if index is not None and index >= 0]


def steps_of(group, count):
    """The sorted real samples of each of the next `count` steps, over all ranks."""
    walks, steps, step = [forever(sampler) for sampler in group], [], []
    while len(steps) < count:
        step += [index for walk in walks for index in real(next(walk))]
        if group[0].state_dict()["consumed_samples"] == group[0].consumed_samples:
            steps.append(sorted(step))
            step = []
    return steps
