"""How the index holds the history of address spaces."""
