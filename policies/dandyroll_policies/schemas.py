"""JSON Schemas of the config's files, made from the models, for editors and for checks in a repository."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from dandyroll_engine.files import atomic_write
from dandyroll_policies.config import KeysFile
from dandyroll_policies.files import DIGEST_PATTERN
from dandyroll_policies.settings import Settings
from dandyroll_policies.tenant import Tenant


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Leave out a default that is not written as the model holds it, such as a duration in seconds."""
        described = super().default_schema(schema)
        if "pattern" in described or not isinstance(described.get("default"), str | int | float):
            described.pop("default", None)
        return described


def json_schemas() -> dict[str, dict[str, Any]]:
    """Return the schemas by the names of their files."""
    settings, tenant, keys = (
        dict[str, Any]({"$schema": _ForEditors.schema_dialect}, **model.model_json_schema(schema_generator=_ForEditors))
        for model in (Settings, Tenant, KeysFile)
    )
    tenant["$defs"]["Token"].update(type=["object", "string"], pattern=DIGEST_PATTERN)  # or a bare digest
    # An override inherits what it leaves out, so nothing in it is required.
    override = tenant["$defs"]["Policy"]
    mark = {name: part for name, part in tenant["$defs"]["Watermark"].items() if name != "required"}
    override["properties"]["watermark"]["anyOf"][0] = mark
    del override["required"]
    return {"dandyroll.json": settings, "tenant.json": tenant, "keys.json": keys}


def write_schemas(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, schema in json_schemas().items():
        with atomic_write(folder / name, private=True) as file:
            file.write(f"{json.dumps(schema, indent=2)}\n".encode())
