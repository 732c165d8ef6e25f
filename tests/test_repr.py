"""repr() is enough to tell one object from another."""

import importlib
import inspect
import re

import megasamplers as ms
from tests.support.corpora import documents, write_pair
from tests.test_public_api import MODULES


def test_every_public_class_has_a_repr():
    """A mixin leaves that to the class that it is mixed into."""
    public = [getattr(module, name) for module in map(importlib.import_module, MODULES) for name in module.__all__]
    classes = [thing for thing in public if inspect.isclass(thing) and not thing.__name__.endswith("Mixin")]
    assert len(classes) > 40
    assert [cls for cls in classes if cls.__repr__ is object.__repr__] == []


def test_a_repr_is_one_short_line_with_what_tells_the_object_apart(tmp_path):
    from megasamplers.compat import cerebras, fairseq
    from megasamplers.integrations import checkpoint, lightning, megatron

    config = {"name": "shuffled", "seed": 7, "micro_batch_size": 2, "global_batch_size": 8, "consumed_samples": 16}
    data, spec = list(range(1000)), {"shape": [3], "dtype": "int32"}
    loader, files = ms.build_dataloader(data, config), ms.IndexedDocuments(write_pair(tmp_path / "web", documents(99)))
    expected = [
        (loader.batch_sampler, "seed=7.*rank 0 of 1, micro_batch_size=2, global_batch_size=8, consumed_samples=16"),
        (ms.TokenBudgetSampler(data[1:], max_tokens=4096), "max_tokens=4096"),
        (next(ms.build_dataloader(data, config).global_batches()), "step=3, 4 micro-batches"),
        (ms.DispatchLoader(data), "epoch=0, 0 batches"),
        (ms.RandomSeedDataset(data, 5), "list, seed=5"),
        (ms.SyntheticDataset(spec), "endless samples of 12 bytes"),
        (cerebras.SyntheticDataProcessor({"synthetic_inputs": spec, "batch_size": 4}), "batch_size=4"),
        (fairseq.BaseBatchGen(), "not built"),
        (files, "web.*99 documents"),
        (ms.ChunkedDataset(files, 8), "web.*rows of 8 tokens"),
        (ms.PackedDataset(files, 32), "web.*up to 32 tokens"),
        (ms.Corpus({"web": data}), "1,000 rows.*web"),
        (ms.OrderedDataset(data, ms.ShuffledOrder(1000), 5), "num_samples=5"),
        (lightning.SamplerCheckpoint(micro_batch_seed=3), "micro_batch_seed=3"),
        (loader, "consumed_samples=16"),
    ]
    for wrapper in (fairseq.LoaderBatchGen, checkpoint.LoaderState, megatron.ExternalIterator):
        expected.append((wrapper(loader), "consumed_samples=16"))
    for thing, pattern in expected:
        assert re.fullmatch(rf"{type(thing).__name__}\(.*{pattern}.*\)", repr(thing)) and len(repr(thing)) < 400
