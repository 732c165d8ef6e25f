"""The engine: steps, rank layouts, passes and state."""
