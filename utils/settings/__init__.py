"""A run's settings. Nothing in this package imports torch, so that --help is instant."""

from utils.settings.flags import Settings

__all__ = ["Settings"]
