"""CPython. native/bpf/python reads its frames, and this says where to find them."""
