"""The errors that this package raises."""


class SamplerConfigError(ValueError, RuntimeError):
    """An argument, config or file can't be used. It is also a RuntimeError, which is what NVIDIA's samplers raise."""


class StateMismatchError(SamplerConfigError):
    """Saved state is damaged, or describes a past that this sampler would not have produced."""
