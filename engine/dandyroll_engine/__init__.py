"""The watermark: its draw, its tests and its entropy. Knows nothing of tenants or Redis."""


class ExplainedError(Exception):
    """An error whose message names the cause and holds no secret or user's text, so a command can print it as it is."""
