"""Disassembles machine code, in a worker."""
