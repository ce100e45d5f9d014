"""The one error that users are meant to see."""


class InputError(ValueError):
    """The user gave something wrong. The message names the file, the place and the cause."""
