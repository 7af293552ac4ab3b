"""The BPF program that reads the frames of CPython."""
