"""Lets any Hydra app use the `sampler` group of an installed megasamplers. The app's own files come first."""

import megasamplers.conf  # noqa: F401  Registers the schemas.
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class MegasamplersSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("megasamplers", "pkg://megasamplers.conf")
