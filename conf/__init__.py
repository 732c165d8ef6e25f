"""The Hydra groups, installed as `megasamplers.conf`. Hydra imports this to read them, which registers their types."""

from megasamplers.config.schemas import register

register()
