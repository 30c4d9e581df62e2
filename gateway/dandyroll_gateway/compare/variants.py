"""The policies to compare: none, the present one, and changes to it such as `unmarkable=near_ties,tie_margin=0.7`."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from dandyroll_engine.watermark import PARAMETERS, Watermark
from dandyroll_gateway.compare.prompts import CompareError
from dandyroll_policies.tenant import Policy

UNMARKED, PRESENT = "unmarked", "present policy"
OFF = Policy.model_validate({"watermark": "off"})

_POLICY_FIELDS = tuple(name for name in Policy.model_fields if name not in ("watermark", "previous_keys"))
_SETTINGS = (*_POLICY_FIELDS, *Watermark.model_fields)

Variant = dict[str, str]


def read_variant(text: str) -> Variant:
    variant = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*[=:]\s*", "=", text).strip(", ")):
        name, _, value = part.partition("=")
        if (name := name.lower().replace("-", "_")) not in _SETTINGS or not value:
            raise CompareError(f"a variant is NAME=VALUE,... with names from: {', '.join(_SETTINGS)}")
        variant[name] = value if name == "key" else value.lower()
    return variant


def policies_to_compare(present: Policy, variants: Sequence[Variant]) -> dict[str, Policy]:
    policies = {UNMARKED: OFF, PRESENT: present}
    for variant in variants:
        name = ", ".join(map("=".join, variant.items()))
        try:
            policies[name] = _changed(present, variant)
        except ValidationError as error:
            detail = error.errors()[0]
            cause = ": ".join([*map(str, detail["loc"][-1:]), detail["msg"].removeprefix("Value error, ")])
            raise CompareError(f"the variant {name}: {cause}") from None
    return policies


def _changed(present: Policy, variant: Variant) -> Policy:
    if not present.watermark and "key" not in variant:
        raise CompareError("the present policy is off, so a variant has to name a key: key=ID")
    mark: dict[str, Any] = present.watermark.model_dump() if present.watermark else {}
    if mark and variant.get("scheme", mark["scheme"]) != mark["scheme"]:
        mark = {name: value for name, value in mark.items() if name not in PARAMETERS[mark["scheme"]]}
    fields: dict[str, Any] = {name: variant.get(name, getattr(present, name)) for name in _POLICY_FIELDS}
    fields["watermark"] = mark | {name: value for name, value in variant.items() if name not in _POLICY_FIELDS}
    return Policy.model_validate(fields | {"previous_keys": () if "key" in variant else present.previous_keys})
