"""Failures that end in one message and an exit status, with no traceback."""

import errno


class MpitrainError(Exception):
    """A failure whose message says all that the user needs: a full disk, a loss that is not finite."""

    status = 1


class InputError(MpitrainError):
    """Bad input or options."""

    status = 2


class StoppedEarly(MpitrainError):
    """Training stopped at a checkpoint; the same command continues it."""

    status = 75


def unwritable_output(error: OSError) -> MpitrainError:
    reason = "it is closed" if error.errno == errno.EBADF else error.strerror
    return MpitrainError(f"cannot write the output: {reason}")
