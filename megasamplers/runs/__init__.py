"""A config or a checkpoint, read into one value that the commands ask."""
