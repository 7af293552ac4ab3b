"""The query socket."""
