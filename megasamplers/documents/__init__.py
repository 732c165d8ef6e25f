"""Documents of tokens, in files or in memory."""
