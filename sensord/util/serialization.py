"""The base class of pydantic models that are stored formats."""

from pydantic import BaseModel, ConfigDict


class StoredModel(BaseModel):
    """Give each field its stored key as `Field(alias=...)`, so that a rename cannot change the format."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True, validate_by_name=True)
