"""The order of a token budget: batches of samples of similar length."""
