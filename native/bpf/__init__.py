"""The unmap probe's source, and the program that compiles it. Installed as `perfmapd._bpf`."""
