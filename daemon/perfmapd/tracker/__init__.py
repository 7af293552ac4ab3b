"""The tracker: events in, lifetimes out. Nothing here does I/O or reads a clock."""
