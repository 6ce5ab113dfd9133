"""Tags urban sound from a sensor network.

The public names are imported on first use, so `import sensord` loads neither NumPy nor ONNX Runtime.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# ONNX Runtime reads this once, on import; its API call comes too late to disable telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_MODULE_BY_NAME = {
    "Reader": "sensord.store.reader",
    "SegmentRejectedError": "sensord.util.errors",
    "SensordError": "sensord.util.errors",
    "TaggedSegment": "sensord.model.tagger",
    "Tagger": "sensord.model.tagger",
    "join_spans": "sensord.analytics.events",
    "load_audio": "sensord.audio.inputs",
    "load_settings": "sensord.settings",
}

if TYPE_CHECKING:
    from sensord.analytics.events import join_spans as join_spans
    from sensord.audio.inputs import load_audio as load_audio
    from sensord.model.tagger import TaggedSegment as TaggedSegment
    from sensord.model.tagger import Tagger as Tagger
    from sensord.settings import load_settings as load_settings
    from sensord.store.reader import Reader as Reader
    from sensord.util.errors import SegmentRejectedError as SegmentRejectedError
    from sensord.util.errors import SensordError as SensordError
else:  # Hidden from type checkers, which would otherwise accept any attribute.
    __all__ = list(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'sensord' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_BY_NAME})
