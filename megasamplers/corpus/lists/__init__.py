"""Lists of sources, in the ways that people write `data_path`."""
