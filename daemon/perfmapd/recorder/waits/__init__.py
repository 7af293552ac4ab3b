"""Records where threads wait."""
