"""Megatron's GPTDataset and BlendedDataset: which tokens an index means, and whether an edit has changed that.

Nothing here needs megatron-core to be installed.
"""
