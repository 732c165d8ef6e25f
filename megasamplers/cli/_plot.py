"""Draws the batch size, the mix and each source's epochs over a run: over its tokens, if it counts those."""

from __future__ import annotations

import numpy as np

from megasamplers.cli._output import printable
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, Order
from megasamplers.orders.base import as_skipping
from megasamplers.runs.mix import epochs_in, taken
from megasamplers.runs.rebuild import core_of
from megasamplers.runs.run import Run, trains_on_a_corpus

_POINTS, _EPOCH_POINTS = 500, 50
_NAMED_SOURCES = 9  # With "others", as many as there are distinct default colours.


def plot(run: Run, end: int, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SamplerConfigError('--plot needs matplotlib. Install the extra "plot": pip install ".[plot]"') from None
    plan, clock = run.plan, run.clock
    last, mix = max(plan.steps.count(end), 1), _mix_of(plan.order)
    steps = sorted({1 + (last - 1) * point // _POINTS for point in range(_POINTS + 1)})
    starts = [plan.steps.after(step - 1) for step in steps]
    counts = [*starts, plan.steps.after(last)]
    edges = [float(clock.tokens(count)) for count in counts] if clock else [*steps, last + 1]

    panels = 1 + bool(mix) + trains_on_a_corpus(plan)
    figure = Figure(figsize=(8, 0.5 + 2.5 * panels), layout="constrained")
    axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    axes[0].stairs([plan.steps.size_at(start) for start in starts], edges, baseline=None, linewidth=2)
    axes[0].set(ylabel="global batch size", ylim=(0, None), xlim=(edges[0], edges[-1]))
    axes[-1].set_xlabel("tokens" if clock else "step")
    if mix:
        cut, (names, changes, shares) = as_skipping(plan.order), mix
        stages = np.searchsorted(changes, [cut.uncut(start) for start in starts], "right") - 1
        named = np.sort(np.argsort(-shares.max(axis=0), kind="stable")[:_NAMED_SOURCES])
        bands, labels = shares[:, named], [printable(names[source]) for source in named]
        if len(named) < len(names):
            bands, labels = np.column_stack([bands, 1 - bands.sum(axis=1)]), [*labels, "others"]
        areas = axes[1].stackplot(edges, bands[[*stages, stages[-1]]].T, step="post")
        axes[1].set(ylabel="share of samples", ylim=(0, 1))
        for text in axes[1].legend(areas[::-1], labels[::-1], loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
            text.set_parse_math(False)  # A name with dollar signs is text, not TeX.
        if trains_on_a_corpus(plan):
            points = sorted({len(steps) * point // _EPOCH_POINTS for point in range(_EPOCH_POINTS + 1)})
            epochs = [epochs_in(run, taken(run, counts[point]))[named] for point in points]
            axes[2].plot([edges[point] for point in points], epochs)
            axes[2].set(ylabel="epochs", ylim=(0, None))
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise SamplerConfigError(f"--plot {path} can't be written: {error}") from None


def _mix_of(order: Order) -> tuple[list[str], list[int], np.ndarray] | None:
    """The sources' names, where each mix starts, and a row of shares for each."""
    if isinstance(core := core_of(order), CorpusOrder):
        return list(core.sources), list(core.history.starts), core.history.table
    if not isinstance(core, BlendedOrder):
        return None
    weights = [core.weights, *(stage for _, stage in core.changes)]
    shares = np.array([[weight / total for weight in stage] for stage in weights for total in [sum(stage)]])
    return [*(core.names or map(str, range(len(core.orders))))], [0, *dict(core.changes)], shares
