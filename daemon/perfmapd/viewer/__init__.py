"""The server of `perfmapctl view`."""
