"""Failures that are shown to the user as a message, with no traceback."""

import errno
import resource


class PerfmapdError(Exception):
    """The message names the cause and ends with what to do."""

    exit_status = 1


class UsageError(PerfmapdError):
    """A fault in the command line or the config, which running it again will not cure."""

    exit_status = 2


def is_out_of_descriptors(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def is_transient(error: OSError) -> bool:
    """Tells whether the error says nothing about the file, so that a later try may succeed."""
    codes = (errno.ENOMEM, errno.ETIMEDOUT, errno.EAGAIN, errno.ESTALE, errno.EIO)
    return is_out_of_descriptors(error) or error.errno in codes


def describe_os_error(error: OSError) -> str:
    """Gives the cause and, for a limit that can be raised, the cure."""
    if error.errno != errno.EMFILE:
        return str(error)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"all {limit} file descriptors are in use. Raise `ulimit -n`, or LimitNOFILE="
