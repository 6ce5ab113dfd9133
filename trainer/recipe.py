"""The recipe schema and its TOML loader. This module does not import torch."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import reduce
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError, model_validator

from sensord.audio.frontend import FrontEnd
from sensord.settings.tables import format_validation_error, merge_tables, parse_nested_value, read_toml
from sensord.util.errors import SettingsError
from sensord.util.serialization import StoredModel

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
PRETRAIN_SUFFIX = "-pretrain"
PATH_KEYS = ("init", "taxonomy")
# The members of an ensemble inherit every other key.
ENSEMBLE_KEYS = {"name", "description", "notes", "members", "combine", "weights"}

Fraction = Annotated[float, Field(ge=0, le=1)]
Fusion = Literal["bound", "max", "mean", "geometric"]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]  # One size for both axes, or (time, frequency).


def to_pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class Architecture(StoredModel):
    """The [network] table: VGG blocks of 3x3 convolutions and pooling. The defaults are Liu's Table 1."""

    channels: tuple[PositiveInt, ...] = Field((64, 128, 256, 512), alias="channels", min_length=1)
    convs: PositiveInt | tuple[PositiveInt, ...] = Field(2, alias="convs")  # For all blocks, or per block.
    stem: Size = Field(1, alias="stem")  # The stride of the first convolution.
    stem_kernel: Size = Field(3, alias="stem_kernel")
    layer: Literal["conv-bn-relu", "conv-relu-bn", "gated"] = Field("conv-bn-relu", alias="layer")
    pool: Literal["avg", "max"] = Field("avg", alias="pool")
    pools: tuple[Size, ...] = Field((), alias="pools")  # Per block. By default 2, and 1 for the last.
    embedding: NonNegativeInt = Field(0, alias="embedding")  # Channels of a final full-band convolution.
    recurrent: NonNegativeInt = Field(0, alias="recurrent")  # Units per direction of a bidirectional GRU.
    time_pool: Literal["mean", "max", "mean+max", "odds"] = Field("mean", alias="time_pool")
    frame_output: bool = Field(False, alias="frame_output", exclude_if=not_)  # Tags per time step.
    hidden: bool = Field(True, alias="hidden")
    towers: int = Field(1, alias="towers", ge=1, le=2)
    input: Literal["standardised", "centred"] = Field("standardised", alias="input")
    dropout: float = Field(0, alias="dropout", ge=0, lt=1)
    fusion: Fusion | Literal["auto"] = Field("auto", alias="fusion")

    @model_validator(mode="after")
    def _validate_blocks(self) -> Self:
        for key, sizes in (("convs", self.depths), ("pools", self.pool_sizes)):
            if len(sizes) != len(self.channels):
                raise ValueError(f"channels gives {len(self.channels)} blocks, but {key} gives {len(sizes)}")
        if any(size % 2 == 0 for size in to_pair(self.stem_kernel)):
            raise ValueError("stem_kernel must be odd")
        return self

    @property
    def depths(self) -> tuple[int, ...]:
        """The number of convolutions in each block."""
        return (self.convs,) * len(self.channels) if isinstance(self.convs, int) else self.convs

    @property
    def pool_sizes(self) -> tuple[tuple[int, int], ...]:
        """The (time, frequency) pooling size after each block."""
        return tuple(map(to_pair, self.pools or (*[2] * (len(self.channels) - 1), 1)))

    @property
    def time_stride(self) -> int:
        """The number of input frames per time step of the last block."""
        return math.prod([to_pair(self.stem)[0], *(size for size, _ in self.pool_sizes)])

    def compute_output_size(self, frames: int, bands: int) -> tuple[int, int]:
        """Return the (frames, bands) of the feature map after the last block."""
        time_stride, frequency_stride = to_pair(self.stem)
        frames, bands = -(-frames // time_stride), -(-bands // frequency_stride)
        for time_stride, frequency_stride in self.pool_sizes:
            frames, bands = frames // time_stride, bands // frequency_stride
        return frames, bands

    def scale_width(self, width: float) -> Self:
        """Multiply the channel counts by `width`, rounding to the multiples of 4 that int8 kernels need."""

        def scale_count(count: int) -> int:
            return count and max(4, 4 * round(count * width / 4))

        if width == 1:
            return self
        sizes = {"embedding": scale_count(self.embedding), "recurrent": scale_count(self.recurrent)}
        return self.model_copy(update={"channels": tuple(map(scale_count, self.channels)), **sizes})


class Recipe(StoredModel, allow_inf_nan=False):
    """The aliases are the keys in recipe files and in manifest.json. See docs/reference/recipes.md.

    Keys with `exclude_if` are stored only when set, so that existing runs keep their fingerprints.
    """

    name: str = Field("model", alias="name", pattern=r"^\w[\w .+-]*$")
    description: str = Field("", alias="description")
    notes: str = Field("", alias="notes")
    licence: str = Field("", alias="licence")

    taxonomy: Path | None = Field(None, alias="taxonomy")
    scenes: dict[str, Any] | None = Field(None, alias="scenes")  # Validated by trainer.scenes.
    # Validated by trainer.examples.teachers.
    distillation: dict[str, Any] | None = Field(None, alias="distillation", exclude_if=not_)
    folds: PositiveInt = Field(1, alias="folds")
    refit: bool = Field(False, alias="refit", exclude_if=not_)
    target_threshold: float = Field(0, alias="target_threshold", ge=0, lt=1)
    drop_empty: bool = Field(False, alias="drop_empty")
    unverified_weight: NonNegativeFloat = Field(1, alias="unverified_weight")
    balanced: bool = Field(False, alias="balanced")

    front_end: FrontEnd = Field(FrontEnd(), alias="front_end")
    pooling: Literal["max", "geometric"] = Field("max", alias="pooling")
    frame_step: NonNegativeInt = Field(0, alias="frame_step")
    context: Literal["raw", "cyclic", "none"] = Field("cyclic", alias="context")
    network: Architecture = Field(Architecture(), alias="network")
    width: float = Field(1, alias="width", gt=0)
    init: Path | None = Field(None, alias="init")
    frozen_layers: NonNegativeInt = Field(0, alias="frozen_layers")
    freeze_norms: bool = Field(False, alias="freeze_norms")
    pretrain: dict[str, Any] | None = Field(None, alias="pretrain")

    seed: NonNegativeInt = Field(0, alias="seed")
    variant: NonNegativeInt = Field(0, alias="variant")
    epochs: PositiveInt = Field(40, alias="epochs")
    batch_size: int = Field(32, alias="batch_size", ge=2)
    optimiser: Literal["adam", "muon"] = Field("adam", alias="optimiser")
    learning_rate: float = Field(1e-3, alias="learning_rate", gt=0)
    muon_rate: float = Field(0.03, alias="muon_rate", gt=0)
    weight_decay: NonNegativeFloat = Field(0, alias="weight_decay")
    schedule: Literal["step", "cosine", "linear"] = Field("step", alias="schedule")
    decay: Fraction = Field(0.9, alias="decay")
    decay_every: PositiveInt = Field(2, alias="decay_every")
    warmup_steps: NonNegativeInt = Field(0, alias="warmup_steps")
    best_epochs: NonNegativeInt = Field(1, alias="best_epochs")

    mixup: NonNegativeFloat = Field(0, alias="mixup")
    spec_augment: bool = Field(False, alias="spec_augment")
    mix_styles: Fraction = Field(0, alias="mix_styles")
    context_dropout: Fraction = Field(0.2, alias="context_dropout")
    loss_monitor: bool = Field(False, alias="loss_monitor")
    monitor_warmup: float = Field(0.25, alias="monitor_warmup", gt=0, lt=1)
    monitor_share: float = Field(0.1, alias="monitor_share", gt=0, le=0.5)

    precision: Literal["int8", "float32"] = Field("int8", alias="precision")
    logit_shift: dict[str, float] = Field({}, alias="logit_shift")
    thresholds: dict[str, Fraction] = Field({}, alias="thresholds")

    members: tuple[Self, ...] = Field((), alias="members")
    combine: Literal["fuse", "stack"] = Field("fuse", alias="combine")
    weights: tuple[NonNegativeFloat, ...] = Field((), alias="weights")

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        frames, bands, members = self.frame_step or self.front_end.frames, self.front_end.bands, self.members
        if 0 in self.network.compute_output_size(frames, bands):
            raise ValueError(f"the network pools {frames} frames by {bands} bands to an empty feature map")
        if self.front_end.has_empty_bands and not self.init:  # An initial model dictates the bands.
            raise ValueError("the lowest bands would be empty: use fewer bands or a longer window")
        if self.scenes is not None and (self.loss_monitor or self.balanced):
            raise ValueError("loss_monitor and balanced need fixed clips: write scenes with `trainer mix`")
        if self.scenes is None and (self.distillation or {}).get("teachers"):
            raise ValueError("distillation.teachers need [scenes], which supplies the audio that they label")
        if self.scenes is not None and (self.distillation or {}).get("probabilities"):
            raise ValueError(
                "distillation.probabilities describe a dataset's clips, so they exclude [scenes]"
            )
        if self.refit and not (self.scenes or {}).get("held_out"):
            raise ValueError("refit needs scenes.held_out, the labeled dataset to cross-validate on")
        if self.mixup and (self.network.frame_output or (self.distillation or {}).get("teachers")):
            raise ValueError("mixup must be 0 with network.frame_output or distillation.teachers")
        if self.combine == "stack" and any(member.scenes or member.members for member in members):
            raise ValueError("stacked members must not have scenes or members of their own")
        if members and self.variant:
            raise ValueError("variant would give all members the same random numbers; set seed instead")
        if self.weights and (len(self.weights) != len(members) or not any(self.weights)):
            raise ValueError(f"weights must have one number for each of {len(members)} members, not all 0")
        if len({member.name for member in members}) < len(members):
            raise ValueError("two members have the same name")
        if len({(member.folds, member.seed) for member in members}) > 1:
            raise ValueError("members must share folds and seed, which set the splits; vary `variant`")
        if self.combine == "stack" and any(member.folds < 2 for member in members):
            raise ValueError("stacking needs out-of-fold predictions: set folds to 2 or more")
        return self

    @property
    def architecture(self) -> Architecture:
        return self.network.scale_width(self.width)

    def to_table(self, excluded_keys: Set[str] = frozenset(), **options: Any) -> dict[str, Any]:
        """Return the JSON-compatible values by recipe key. `options` are passed to `model_dump`."""
        table = self.model_dump(mode="json", **options)
        return {key: value for key, value in table.items() if key not in excluded_keys}

    def build_pretrain_recipe(self) -> "Recipe":
        """Return this recipe overridden by its [pretrain] table, without the keys of the final model."""
        table = self.to_table({"pretrain", "folds", "refit", "notes", "logit_shift", "thresholds"})
        return validate_recipe(
            merge_tables(table | {"name": self.name + PRETRAIN_SUFFIX}, self.pretrain or {})
        )


def list_builtin_recipes() -> list[str]:
    """Return the names in natural order. Files that start with an underscore are bases for `extends`."""
    names = [path.stem for path in RECIPE_DIRECTORY.glob("[!_]*.toml")]
    return sorted(names, key=lambda name: re.sub(r"-(\d)$", r"-0\1", name))


def load_recipe(name: str | Path, assignments: Iterable[str] = ()) -> Recipe:
    """Load a built-in recipe or a TOML file, overridden by KEY=VALUE `assignments`."""
    path = _find_recipe_file(str(name), Path())
    overrides: dict[str, Any] = reduce(merge_tables, map(_parse_assignment, assignments), {})
    return validate_recipe(_resolve_members(path, overrides, ()))


def validate_recipe(table: Mapping[str, Any]) -> Recipe:
    """Return the recipe for a resolved table, such as the one in a model's manifest."""
    try:
        return Recipe.model_validate(table)
    except ValidationError as error:
        if any(detail["loc"][:1] == ("members",) for detail in error.errors()):
            for member in table["members"]:  # Report only the first invalid member.
                validate_recipe(member)
        message = format_validation_error(error, _iter_recipe_keys())
        raise SettingsError(f"invalid recipe {table.get('name')}: {message}") from None


def _parse_assignment(text: str) -> dict[str, Any]:
    key, separator, value = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise SettingsError(f"--set takes KEY=VALUE, not {text!r}")
    if key in PATH_KEYS:
        return {key: Path(value).expanduser() if value else None}
    max_splits = 1 if key.startswith(("thresholds.", "logit_shift.")) else -1  # Tag keys contain a dot.
    return parse_nested_value(key.split(".", max_splits), value)


def _find_recipe_file(name: str, directory: Path) -> Path:
    """A built-in recipe takes precedence over a file in `directory`, unless `name` ends in .toml."""
    candidates = [directory / Path(name).expanduser()]
    if not name.lower().endswith(".toml"):
        candidates = [RECIPE_DIRECTORY / f"{name.lower()}.toml", *candidates, directory / f"{name}.toml"]
    if path := next(filter(Path.is_file, candidates), None):
        return path.resolve()
    raise SettingsError(f"recipe {name!r} not found; `trainer recipes` lists the built-in recipes")


def _resolve_members(path: Path, overrides: dict[str, Any], ancestors: tuple[Path, ...]) -> dict[str, Any]:
    table = merge_tables(_read_recipe_table(path, ancestors), _resolve_member_paths(overrides, Path()))
    inherited = {key: value for key, value in table.items() if key not in ENSEMBLE_KEYS}
    members = [_resolve_members(member, inherited, (*ancestors, path)) for member in table.get("members", [])]
    return table | {"members": members}


def _read_recipe_table(path: Path, ancestors: tuple[Path, ...]) -> dict[str, Any]:
    """Return the file's table merged over the one that it extends. Paths are relative to the file."""
    if path in ancestors:
        raise SettingsError(f"the recipe {path} includes itself")
    defaults = {"name": "-".join(re.findall(r"\w[\w.+]*", path.stem)), "description": ""}
    table = defaults | _resolve_member_paths(read_toml(path), path.parent)
    table |= {key: path.parent / Path(str(table[key])).expanduser() for key in PATH_KEYS if table.get(key)}
    if base_name := table.pop("extends", None):
        base_path = _find_recipe_file(str(base_name), path.parent)
        return merge_tables(_read_recipe_table(base_path, (*ancestors, path)), table)
    return table


def _resolve_member_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    if "members" not in table:
        return table
    if not isinstance(table["members"], list):
        raise SettingsError('members must be a list of recipes, such as ["liu-2", "liu-9"]')
    return table | {"members": [_find_recipe_file(str(member), directory) for member in table["members"]]}


def _iter_recipe_keys() -> Iterator[str]:
    for key, value in Recipe().to_table().items():
        yield key
        yield from (f"{key}.{subkey}" for subkey in (value if isinstance(value, dict) else ()))
