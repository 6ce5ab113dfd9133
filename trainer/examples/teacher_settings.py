"""The schema of a recipe's [distillation] table. Field names are recipe keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from sensord.settings.tables import format_validation_error
from sensord.util.errors import SettingsError


class TeacherSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """An ONNX graph from log-mel windows, (n, 1, bands, frames), to logits, (n, classes)."""

    model: str  # Paths are relative to the data directory.
    classes: str  # A CSV file of class indices and names.
    mapping: dict[str, tuple[str, ...]] = {}  # Overrides the shared mapping.

    # The front end, in order of application. Lengths are in samples at `sample_rate`.
    sample_rate: PositiveInt = 32_000
    rms: PositiveFloat = 0.1
    pre_emphasis: float = Field(0, ge=0, le=1)
    window: PositiveInt = 800
    hop: PositiveInt = 320
    fft_size: PositiveInt = 1024
    exponent: PositiveFloat = 2  # 1 for magnitude, 2 for power.
    bands: PositiveInt = 128
    low_hz: NonNegativeFloat = 0
    high_hz: PositiveFloat = 15_000
    log_offset: PositiveFloat = 1e-5
    mean: float = 0
    deviation: PositiveFloat = 1
    frames: PositiveInt = 1000


class DistillationSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    teachers: dict[str, TeacherSettings] = {}
    mapping: dict[str, tuple[str, ...]] = {}  # From each tag to the teachers' classes that imply it.
    logit_shift: dict[str, float] = {}  # By tag. AudioSet taggers give low probabilities to distant sounds.
    weight: float = Field(0.5, gt=0, le=1)  # Of a teacher's target in the loss, relative to a label.
    # On a CPU, rendering and the teachers cost four times as much as the student's step.
    share: float = Field(1, ge=0, le=1)  # Of the batches, that the teachers label.
    cached_batches: NonNegativeInt = 0  # If set, those are drawn from this many, which stay in memory.
    probabilities: str = ""  # A prediction file, whose values replace a dataset's unknown labels.


def validate_distillation_settings(table: Mapping[str, Any] | None) -> DistillationSettings:
    try:
        return DistillationSettings.model_validate(table or {})
    except ValidationError as error:
        cause = format_validation_error(error, DistillationSettings.model_fields)
        raise SettingsError(f"invalid [distillation] table: {cause}") from None
