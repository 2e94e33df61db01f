"""The errors that bad input raises. Each message gives the cause and the fix."""


class Error(Exception):
    """Something the caller can put right."""


class CheckpointError(Error):
    """A model or adapter is missing, damaged or not supported."""


class InputError(Error, ValueError):
    """A text, token id or option cannot be used."""


class TaskError(Error):
    """This kind of model cannot do the task."""
