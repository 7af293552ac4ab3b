"""Sources of names, one a file."""
