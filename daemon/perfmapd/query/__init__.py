"""The queries. Each reads the store, so a live answer and an offline one are the same code."""
