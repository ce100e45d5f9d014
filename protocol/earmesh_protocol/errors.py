"""The errors that users are meant to see."""


class InputError(ValueError):
    """The user gave something wrong. The message names the file, the place and the cause."""


class FieldError(ValueError):
    """Raised by a model's validator to blame one field; ``place`` is its path within the model."""

    def __init__(self, cause: str, *place: str | int) -> None:
        super().__init__(cause)
        self.place = place
