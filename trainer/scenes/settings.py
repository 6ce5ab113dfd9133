"""The schema of a recipe's [scenes] table. Field names are recipe keys."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt, ValidationError

from sensord.settings.tables import format_validation_error
from sensord.util.errors import SettingsError

Fraction = Annotated[float, Field(ge=0, le=1)]
DecayTime = Annotated[float, Field(ge=0.01, le=20)]


class SoundSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """One pool of events or backgrounds."""

    # Relative to the data directory: "DIRECTORY", "PATTERN/*.ogg", or "DIRECTORY:LABEL,LABEL" to filter a
    # labeled dataset. "synth:NAME" selects a generator in sensord.synth.
    clips: tuple[str, ...] = Field(min_length=1)
    tags: tuple[str, ...] | None = None  # Tags present in every clip. None uses the dataset's labels.
    unsure: tuple[str, ...] = ()  # Tags that may also be present, and are masked in the loss.
    unlabeled: bool = False  # Every tag is unknown, so only a teacher gives targets.
    weight: NonNegativeFloat = 1  # Sampling weight, relative to the other pools.
    variants: PositiveInt = 60  # Recordings generated per synthetic sound.
    tunes: bool = False  # The clips are single notes, to be sequenced into tunes.


class EventSettings(SoundSettings, frozen=True):
    sustained: bool = False  # The event may loop for the whole scene.
    boost_db: float = Field(0, ge=-60, le=60)  # Added to `prominence_db`.
    single: Fraction = 0  # Probability of cropping a transient sound to one occurrence, such as one bark.
    muffled: Fraction = 0  # Probability of low-pass filtering, as by a wall or a car body.
    near: bool = False  # The source is at the microphone: no distance filter or reverberation.
    bass: bool = False  # Low frequencies identify the event: no bass roll-off.


class BackgroundSettings(SoundSettings, frozen=True):
    # Use noise with each clip's stationary spectrum. `unsure` tags are masked only in clips that have them.
    steady: bool = False
    alone: Fraction = 0  # Probability of a scene with no events.
    doubled: Fraction = 0  # Probability of adding a second background from this pool.


class FalsePositiveLimit(BaseModel, frozen=True, extra="forbid"):
    """The share of some pools' held-out recordings in which a tag that is absent may reach its threshold."""

    kinds: tuple[str, ...]  # Names of `events` or `backgrounds` pools.
    rate: Fraction
    exempt: tuple[str, ...] = ()  # Tags that this limit does not apply to.


class SceneSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    events: dict[str, EventSettings] = {}
    backgrounds: dict[str, BackgroundSettings] = Field(min_length=1)
    without: tuple[str, ...] = ()  # Glob patterns of `clips` entries to exclude.
    held_out: str = ""  # The `clips` entry to validate on. If empty, there is no validation set.
    reserve: bool = False  # Hold out a fifth of each pool, as `held_out` does, even if that is empty.
    # Shares of the source recordings, chosen by a hash of their group. They replace the fifth of `reserve`.
    validation_share: Fraction = 0  # Only for fitting thresholds.
    test_share: Fraction = 0  # Never used by the trainer.
    false_positives: dict[str, FalsePositiveLimit] = {}
    min_threshold: Fraction = 0.3
    added_tags: tuple[str, ...] = ()  # Coarse tags to append to the taxonomy.
    unreported: tuple[str, ...] = ()  # Tags that are trained but omitted from the model's results.

    count: PositiveInt = 1200  # Full-window scenes per epoch.
    events_per_scene: float = Field(1.5, ge=0, le=20)  # Poisson mean.
    # Range of an event's peak level above the background, dominated by the bands with the highest ratio.
    prominence_db: tuple[float, float] = (0, 20)
    close: Fraction = 0.25  # Probability of an additional gain of up to `close_db`.
    close_db: float = Field(45, ge=0, le=60)
    isolated: Fraction = 0  # Probability of one event with an inaudible background, as in a studio clip.
    reverberant: Fraction = 0.8
    reverberation_db: tuple[float, float] = (-10, 16)  # Relative to the direct sound.
    decay_s: tuple[DecayTime, DecayTime] = (0.4, 2.4)
    rise_s: tuple[NonNegativeFloat, NonNegativeFloat] = (0, 0.12)

    # These apply only in training.
    short: Fraction = 0.5  # Probability of a batch of more, shorter scenes.
    short_frames: tuple[Annotated[int, Field(ge=32)], ...] = Field((96, 160, 160, 224), min_length=1)
    warp: float = Field(0.07, ge=0, le=0.3)  # Standard deviation of the log tempo and log pitch factors.
    equaliser_db: float = Field(2, ge=0, le=20)  # Standard deviation of the microphone response.
    narrowband: Fraction = 0.2
    dropouts: Fraction = 0  # Probability of runs of zero samples. Applies only with teachers.

    def get_active_entries(self, sounds: SoundSettings) -> list[str]:
        """Return the entries of `sounds.clips` that `without` and a zero weight do not exclude."""
        entries = sounds.clips if sounds.weight else ()
        return [entry for entry in entries if not any(fnmatchcase(entry, glob) for glob in self.without)]


def validate_scene_settings(table: Mapping[str, Any]) -> SceneSettings:
    try:
        return SceneSettings.model_validate(table)
    except ValidationError as error:
        cause = format_validation_error(error, SceneSettings.model_fields)
        raise SettingsError(f"invalid [scenes] table: {cause}") from None
