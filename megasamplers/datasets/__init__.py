"""Dataset wrappers and synthetic data."""
