"""Why a request was not served quite as its policy or its caller wanted."""

from enum import IntFlag


class Warnings(IntFlag):
    """Records store these bits: add to them, never renumber."""

    TEMPERATURE_ZERO = 1
    BEAM_SEARCH = 2
    TOP_K_ONE = 4
    NEAR_GREEDY = 8
    TEMPERATURE_RAISED = 16
    IDENTICAL_CHOICES = 32
    OPTED_OUT = 64
    OPT_OUT_DENIED = 128
    PREVIOUS_KEY = 256
    NEAR_TIES = 512

    @property
    def labels(self) -> list[str]:
        """As they stand in headers, logs and receipts: `temperature-zero`."""
        return [str(flag.name).lower().replace("_", "-") for flag in self]


NO_WARNINGS = Warnings(0)
WARNING_LABELS = tuple((~NO_WARNINGS).labels)
"""Of all, in the order of their bits."""
