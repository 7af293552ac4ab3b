"""The two commands: perfmapd records, and perfmapctl asks."""
