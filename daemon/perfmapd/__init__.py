"""A Linux profiler that knows what an address meant at the moment it was sampled.

`Client` is the only public name. Every submodule is private, and may change in any release.
"""

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from perfmapd.client import Client
else:

    def __getattr__(name: str) -> type:
        """Imports `Client` on first use, so a command can first prepare for signals and limits."""
        if name != "Client":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from perfmapd.client import Client

        return Client


__all__ = ["Client"]
