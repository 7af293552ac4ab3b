"""Joins the kernel to the tracker, the store and the socket."""
