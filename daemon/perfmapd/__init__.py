"""A Linux profiler that knows what an address meant at the moment it was sampled.

`Client` is the only public name. Every submodule is private, and may change in any release.
"""

from perfmapd.client import Client

__all__ = ["Client"]
