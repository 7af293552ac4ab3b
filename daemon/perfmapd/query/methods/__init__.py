"""The socket methods, one to a file."""
