"""Chooses perf events, opens them, and reads their counters."""
