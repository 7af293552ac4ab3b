"""Symbols that come and go: those of JIT code, and the kernel's."""
