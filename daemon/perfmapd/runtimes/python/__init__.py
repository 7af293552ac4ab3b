"""CPython. native/bpf/runtimes reads its frames, and this says where to find them."""
