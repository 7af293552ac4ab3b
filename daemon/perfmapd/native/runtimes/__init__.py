"""What C and BPF are told of runtimes, and tell of them."""
