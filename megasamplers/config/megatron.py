"""A Megatron job's training data as its arguments describe it. The launcher and the commands both start from here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from megasamplers._values import whole
from megasamplers.compat.dropin import EXTRAS
from megasamplers.config.keys import LOADER_KEYS
from megasamplers.config.samplers import sampler_from
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.megatron_data.arguments import blend_from
from megasamplers.megatron_data.tables import Blend
from megasamplers.orders import Order, SequentialOrder
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import cursor_of, edit
from megasamplers.sampling.samplers import PretrainingSampler
from megasamplers.sampling.schedule import BatchSchedule, ramped
from megasamplers.sampling.settings import ORIGINALS
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps

RECORD = "megasamplers"  # The name, among a checkpoint's arguments, of what the launcher saves.


@dataclass
class Record:
    """What a checkpoint holds of ours."""

    state: Any  # The training loader's.
    validation_layout: list[int]  # The micro-batch size and the number of ranks with which the run began to validate.
    unknown_steps: int = 0  # How many first steps had batch sizes or data that the state doesn't show.
    spare_rows: int = 0
    folder: str = ""  # The job's working directory, from which its relative paths count.
    corpus: bool = False  # Whether the job had name=corpus.
    held_out: str = ""  # With that, a digest of the held-out shards. Older records lack it.


def read_record(saved: Any) -> Record:
    try:
        record = Record(**{field.name: {"held_out": "", **saved}[field.name] for field in fields(Record)})
        micro_batch_size, ranks = (whole("validation_layout", size, 1) for size in record.validation_layout)
        counts = whole("unknown_steps", record.unknown_steps), whole("spare_rows", record.spare_rows)
        folder, corpus = str(record.folder), bool(record.corpus)
        return Record(record.state, [micro_batch_size, ranks], *counts, folder, corpus, str(record.held_out))
    except (KeyError, TypeError, ValueError) as error:
        raise StateMismatchError(
            f"What the checkpoint holds of megasamplers is damaged or foreign: {error!r}."
        ) from None


def cuts(settings: Mapping[str, Any], steps: Steps) -> Order:
    """An order with the skips in `settings`, for when there is no dataset yet."""
    return Skips(settings.get("skip_steps"), settings.get("skip_samples")).cut(SequentialOrder(1), steps, None)


@dataclass(frozen=True)
class Job:
    """`arguments` have Megatron-LM's names. Their own `iteration` is the one at which the job was started."""

    arguments: Mapping[str, Any]
    iteration: int
    saved_at: float | None = None  # If they are a checkpoint's, the time of its files.

    @classmethod
    def of(cls, arguments: Mapping[str, Any], iteration: int, corpus: bool) -> Job:
        """One corpus serves all phases: it takes each phase's data as an edit of its mix."""
        return cls({"iteration": 0, **arguments} | ({"phase_transition_iterations": None} if corpus else {}), iteration)

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def data_parallel_size(self) -> int:
        return self["data_parallel_size"] * (self["gtp_weight_remat_size"] or 1)

    @property
    def validation_layout(self) -> list[int]:
        return [self["eval_micro_batch_size"] or self["micro_batch_size"], self.data_parallel_size]

    @property
    def first_iteration(self) -> int:
        """Each phase has a dataset of its own, which is read from its start."""
        return max(first for first in (0, *(self["phase_transition_iterations"] or ())) if first <= self["iteration"])

    @property
    def position(self) -> int:
        """Under phases Megatron goes by the iteration, whatever batch sizes the run has had before."""
        if self["phase_transition_iterations"]:
            return (self.iteration - self.first_iteration) * self["global_batch_size"]
        return self["consumed_train_samples"]

    @property
    def samples(self) -> int:
        """How many Megatron asks its dataset for."""
        total = self["train_samples"] or self["train_iters"] * self["global_batch_size"]
        later = [
            n * self["global_batch_size"] for n in self["phase_transition_iterations"] or () if n > self["iteration"]
        ]
        return min([*later, total]) - self.first_iteration * self["global_batch_size"]

    @property
    def last_count(self) -> int:
        """Where the run ends. Iterations so far may have had another batch size, as they do before a longer context."""
        if self["train_samples"] or self["step_batch_size_schedule"] or self["phase_transition_iterations"]:
            return self.samples
        return self["consumed_train_samples"] + (self["train_iters"] - self.iteration) * self["global_batch_size"]

    def sizes(self, ramps: bool = True) -> BatchSchedule:
        """Without `ramps`, as in the versions that accept a ramp-up and ignore it."""
        if self["step_batch_size_schedule"]:
            # Only its samples: Megatron divides by today's length, whatever lengths the run has had.
            return BatchSchedule(BatchSchedule.parse(self["step_batch_size_schedule"], self["seq_length"]).thresholds)
        sizes = BatchSchedule.constant(self["global_batch_size"])
        if ramps and self["rampup_batch_size"]:
            sizes = ramped(self["rampup_batch_size"], self["global_batch_size"])
        multiple = self["micro_batch_size"] * self.data_parallel_size if self["decrease_batch_size_if_needed"] else 1
        return BatchSchedule([(start, max(size - size % multiple, multiple)) for start, size in sizes.thresholds])

    def sampler(self, dataset: Any, settings: Mapping[str, Any], sizes: BatchSchedule, rank: int = 0) -> Any:
        """At position 0: the sampler that `settings` name, or else the one with the order of Megatron's own."""
        ranks = {"data_parallel_rank": rank, "data_parallel_size": self.data_parallel_size}
        layout = {"micro_batch_size": self["micro_batch_size"], "global_batch_size": sizes, **ranks}
        if "name" in settings:
            sampler = sampler_from({**settings, **layout}, dataset)
            # Under these Megatron pulls once for each step, and cuts the micro-batches from what it gets.
            if self["dataloader_type"] == "batch" or self["hybrid_context_parallel"]:
                edit(sampler, whole_steps=True)
            return sampler
        if self["dataloader_type"] == "cyclic":
            return sampler_from(
                {"dataloader_type": "cyclic", "data_sharding": self["data_sharding"], **settings, **layout}, dataset
            )
        if key := min(settings.keys() - {*EXTRAS, *LOADER_KEYS}, default=None):
            raise SamplerConfigError(
                f"{key} is not a setting of Megatron's own order. Remove it, or choose another order with name."
            )
        layout |= {key: value for key, value in settings.items() if key in EXTRAS}
        if self["dataloader_type"] == "batch":
            from megasamplers.compat import bridge  # It imports torch, as the next does, and the commands don't.

            ending = {"drop_last": self["drop_last"], "pad_samples_to_global_batch_size": not self["drop_last"]}
            return bridge.MegatronPretrainingBatchSampler(len(dataset), 0, **layout, **ending, seed=self["seed"])
        if self["hybrid_context_parallel"]:
            from megasamplers.compat import megatron_lm

            return megatron_lm.HybridCPMegatronPretrainingSampler(len(dataset), 0, **layout)
        return PretrainingSampler(SequentialOrder(len(dataset)), **layout)

    def blend(self, open_file: Callable[[str], Any]) -> Blend:
        return blend_from(self.arguments, self.samples, open_file)

    def past_steps(self) -> tuple[Steps, int]:
        """The steps that stock Megatron has taken, and how many of them have unknown sizes.

        The arguments are only the latest. Where the sizes in them don't lead to the saved count, the steps so far get
        equal shares of it, so that later ones still have Megatron's numbers.
        """
        count, done = self.position, self.iteration - self.first_iteration
        sizes = next((one for one in (self.sizes(), self.sizes(False)) if one.consumed_after(done) == count), None)
        steps = Steps().continued(0, (sizes or self.sizes()).thresholds)
        if sizes is None and 0 < done <= count:
            share, larger = divmod(count, done)
            steps = Steps([(0, share), ((done - larger) * share, share + 1)]).continued(count, self.sizes().thresholds)
        return steps, 0 if sizes else done

    def past(self, blend: Blend | None, total_samples: int, settings: Mapping[str, Any]) -> Plan:
        """The plan that stock Megatron has followed, over `blend` if that is known."""
        steps = self.past_steps()[0]
        originals = {key: settings[key] for key in ORIGINALS[:2] if key in settings}
        sampler = self.sampler(
            range(blend.size if blend else total_samples), originals, BatchSchedule.constant(steps.stages[-1][1])
        )
        plan = cursor_of(sampler).plan
        return replace(plan, steps=Steps(steps.stages, plan.steps.cut), data=blend and blend.to_json())


def bridge_job(config: Any, iteration: int, consumed_samples: int, data_parallel_size: int) -> Job:
    """From Bridge's ConfigContainer, or from the run_config.yaml that it saves."""

    def get(node: Any, name: str) -> Any:
        return node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)

    def words(blend: Any) -> list[Any] | None:
        return blend and (
            blend[0] if blend[1] is None else [x for pair in zip(blend[1], blend[0], strict=True) for x in pair]
        )

    train, data = get(config, "train"), get(config, "dataset")
    sizes = (
        "micro_batch_size global_batch_size rampup_batch_size decrease_batch_size_if_needed train_iters train_samples"
    )
    options = (
        "dataloader_type data_sharding seq_length split mid_level_dataset_surplus eod_mask_loss reset_position_ids "
        "reset_attention_mask fim_data allow_ambiguous_pad_tokens"
    )
    arguments = {name: get(train, name) for name in sizes.split()} | {name: get(data, name) for name in options.split()}
    for part, blend in zip(("train", "valid", "test"), get(data, "blend_per_split") or (), strict=False):
        arguments[f"{part}_data_path"] = words(blend)
    seeds = get(data, "seed"), get(data, "random_seed"), get(get(config, "rng"), "seed")
    arguments |= {
        "data_path": words(get(data, "blend")),
        "seed": next((seed for seed in seeds if seed is not None), None),
        "drop_last": get(train, "num_epochs") is None and get(data, "drop_last") is not False,
        "create_attention_mask_in_dataloader": get(data, "create_attention_mask"),
        "dataloader_inter_document_masking": get(data, "inter_document_masking"),
        "data_cache_path": get(data, "path_to_cache"),
        "data_parallel_size": data_parallel_size,
        "consumed_train_samples": consumed_samples,
        "iteration": iteration,
    }
    return Job(arguments, iteration)
