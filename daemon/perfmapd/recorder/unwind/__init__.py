"""Supplies the drain's unwinder with mappings and rules, and relieves it under pressure."""
