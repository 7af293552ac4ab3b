"""Reads Java frames out of a running HotSpot JVM."""
