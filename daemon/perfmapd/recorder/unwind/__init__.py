"""Supplies the drain's unwinder with mappings and rules, and applies backpressure."""
