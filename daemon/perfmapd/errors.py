"""Failures that are shown to the user as a message, with no traceback."""


class PerfmapdError(Exception):
    """The message names the cause and ends with what to do."""

    exit_status = 1


class UsageError(PerfmapdError):
    exit_status = 2
