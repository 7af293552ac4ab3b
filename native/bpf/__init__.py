"""The BPF programs, a folder each, and the loader for them. Installed as `perfmapd._bpf`."""
