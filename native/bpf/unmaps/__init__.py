"""The unmap probe, which reports the changes to an address space that perf_event does not."""
