"""Exception types for errors that the user can correct."""


class SensordError(Exception):
    """An expected error. The CLI prints its message without a traceback."""


class SettingsError(SensordError):
    """A setting, recipe key or TOML file is invalid or unreadable."""


class ModelFileError(SensordError):
    """A model file is missing, corrupt or incompatible."""


class DatasetError(SensordError):
    """A dataset, label table or taxonomy is invalid or unreadable."""


class SegmentRejectedError(SensordError):
    """A segment cannot be tagged. `reason` is a stable code, and `detail` is a human-readable message."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return self.detail
