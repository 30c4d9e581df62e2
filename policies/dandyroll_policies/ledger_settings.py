"""The parts of `dandyroll.yaml` that say how records are sealed, and where old ones go."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from dandyroll_policies.fields import Duration, Section


class SealSettings(Section):
    every: Duration = Field(default=60, le=240)


def _archive_url(url: str) -> str:
    if "://" in url:
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.hostname:
            raise ValueError("expected a folder, or s3://bucket/prefix")
        if parts.username or parts.password:
            raise ValueError("takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return url


class ArchiveSettings(Section):
    url: Annotated[str, Field(min_length=1), AfterValidator(_archive_url)]
    """Or a folder, relative to the config folder."""
    after: Duration = 86_400

    @model_validator(mode="before")
    @classmethod
    def _read_bare_url(cls, fields: Any) -> Any:
        return {"url": fields} if isinstance(fields, str) else fields
