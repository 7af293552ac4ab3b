"""The commands about address spaces, and the memory in them."""
