"""The watermark: its draw, its tests and its entropy. It reads no config and no Redis."""


class ExplainedError(Exception):
    """An error whose message names the cause and holds no secret or user's text, so a command can print it as it is."""


class DetectionError(ExplainedError, ValueError):
    """Bad input to a detection. The message names the cause, and never quotes a text or a key."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The option or field at fault, if there is one."""
