"""Attaches events to what is recorded, and keeps them attached."""
