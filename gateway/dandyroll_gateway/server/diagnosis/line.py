from typing import Literal

Line = tuple[Literal["ok", "note", "FAIL"], str]
