"""Reading files and rows: the text of each, and the parts that could not be read."""

from dandyroll_engine import DetectionError


class UnreadableError(DetectionError):
    """A file, or one part of it, cannot be read. The message says why and what to do, and never quotes the file."""


class LimitError(UnreadableError):
    """A file is beyond a limit. Wherever in it this is raised, the whole file is refused."""
