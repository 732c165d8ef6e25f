"""The errors that this package raises."""

from megasamplers._urls import without_secrets


class SamplerConfigError(ValueError, RuntimeError):
    """An argument, config or file can't be used. The message names the cause and the remedy.

    It is a ValueError, and also a RuntimeError, which is what NVIDIA's samplers raise.

    >>> ShuffledOrder(0)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    megasamplers.errors.SamplerConfigError: total_samples=0 ...
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(one) if isinstance(one, str) else one for one in arguments))


class StateMismatchError(SamplerConfigError):
    """Saved state is damaged, too new, or from another run, so going on from it would repeat or skip samples.

    >>> one, other = (PretrainingSampler(ShuffledOrder(8, seed), micro_batch_size=2) for seed in (1, 2))
    >>> other.load_state_dict(one.state_dict())  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    megasamplers.errors.StateMismatchError: The state differs from this sampler in seed: 1 was saved, ...
    """


class NoTokensError(SamplerConfigError, AttributeError):
    """There is no count of tokens. Code that looks through all of a loader's attributes passes over it."""
