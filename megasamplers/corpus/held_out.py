"""The sampler for a corpus's validation or test part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from megasamplers.corpus.edits import MixSettings
from megasamplers.datasets.identity import Fingerprint
from megasamplers.orders import Order, ShuffledOrder
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.samplers import EvaluationSampler
from megasamplers.sampling.state import read_count

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus


class HeldOutSampler(EvaluationSampler):
    """The same rows in every pass: as many as there are, in the training's mix, or without weights each one once."""

    def __init__(self, corpus: Corpus, mix: MixSettings, **options: Any) -> None:
        self.corpus = corpus
        by_size = np.allclose(mix.stages[0] / mix.stages[0].sum(), np.array(corpus.sizes) / len(corpus), atol=0)
        self._order = ShuffledOrder(len(corpus), mix.seed) if by_size else mix.order()
        super().__init__(len(corpus), **options)
        if corpus.lists_folders:
            self._cursor.data = Fingerprint(corpus.shards.fingerprint["data"], None)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """It starts at 0 whatever was saved, so edited sources can't make it repeat anything."""
        super().load_state_dict({"consumed_samples": read_count(state)}, strict=False)
        if (data := self._cursor.data) and state.get("data") not in (None, data.fingerprint) and not self._ranks.rank:
            logger.warning("The held-out shards have changed, so losses on them can't be compared with earlier ones.")

    def _order_of(self, total_samples: int) -> Order:
        return self._order
