"""The newest seals and checkpoint of each tenant, kept in the state folder, where Redis's writers cannot reach."""

import re
from pathlib import Path

import msgspec

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger.checkpoint import Checkpoint
from dandyroll_gateway.ledger.seals import Seal
from dandyroll_gateway.ledger.signing import read_unverified
from dandyroll_policies.config import TENANT_NAME_PATTERN


class Witnessed(msgspec.Struct):
    """Each as it was signed."""

    checkpoint: str = ""
    seals: dict[str, str] = msgspec.field(default_factory=dict)
    """By writer: its newest, if the checkpoint has not counted it."""

    def _numbers(self) -> dict[str, int]:
        """Of each writer's newest seal, and under no name, of the checkpoint."""
        checkpoint = read_unverified(self.checkpoint.encode(), Checkpoint) if self.checkpoint else Checkpoint("")
        counted = {writer: head.number for writer, head in checkpoint.heads.items()}
        newer = {writer: read_unverified(token.encode(), Seal).number for writer, token in self.seals.items()}
        return {"": checkpoint.number} | {
            name: max(counted.get(name, 0), newer.get(name, 0)) for name in counted | newer
        }

    def has_reached(self, other: "Witnessed") -> bool:
        if other == self:
            return True
        own = self._numbers()
        return all(own.get(name, 0) >= number for name, number in other._numbers().items())

    def joined(self, other: "Witnessed") -> "Witnessed":
        """The newer of each."""
        both = Witnessed(max(self, other, key=lambda one: one._numbers()[""]).checkpoint)
        for one in (self, other):
            own, known = one._numbers(), both._numbers()
            both.seals |= {writer: token for writer, token in one.seals.items() if own[writer] > known.get(writer, 0)}
        return both


class Witness:
    def __init__(self, state_folder: Path) -> None:
        self._folder = state_folder / "witness"

    def tenants(self) -> set[str]:
        return {path.stem for path in self._folder.glob("[!.]*.json")}

    def read(self, tenant: str) -> Witnessed | None:
        if not re.fullmatch(TENANT_NAME_PATTERN, tenant):
            return None
        try:
            return msgspec.json.decode((self._folder / f"{tenant}.json").read_bytes(), type=Witnessed)
        except (FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
            return None  # the report says that there was none

    def write(self, tenant: str, witnessed: Witnessed) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(self._folder / f"{tenant}.json") as file:
            file.write(msgspec.json.encode(witnessed))
