"""Megatron-LM and Megatron Bridge: `install()` for their own training loops, or an iterator for `external`."""

import importlib.util
import sys

try:  # Without importing it, which is the script's to do.
    _found = sys.modules.get("megatron.core") or importlib.util.find_spec("megatron.core")
except ImportError:
    _found = None
if not _found:
    raise ImportError(
        'This integration needs Megatron Core. Install the extra megasamplers[megatron]: pip install ".[megatron]"'
    )

from megasamplers.integrations.megatron.external import ExternalIterator, external_iterator
from megasamplers.integrations.megatron.installing import install

__all__ = ["ExternalIterator", "external_iterator", "install"]
