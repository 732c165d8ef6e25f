"""One config, with its files on the disk or behind a URL."""

import json
from itertools import chain, islice, repeat

import megasamplers as ms


def loader_at(root, state=None, **keys):
    data = {} if "data_path" in keys else {"sources": {"web": f"{root}/web", "code": f"{root}/code"}}
    loader = ms.build_dataloader(None, {"name": "corpus", "seq_length": 16, "micro_batch_size": 5} | data | keys)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def plain(batch):
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}


def batches(loader, count):
    return [plain(batch) for batch in islice(chain.from_iterable(repeat(loader)), count)]
