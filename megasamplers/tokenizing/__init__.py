"""From files of text to a folder of token files. Nothing here imports torch."""
