"""The payload of a segment: its audio, or only its results."""

from collections.abc import Callable, Mapping
from time import time

from sensord.audio.decode import Audio
from sensord.audio.encode import Codec, encode_audio
from sensord.ingest.metadata import Metadata, resolve_time_and_position
from sensord.ingest.results import encode_results
from sensord.settings import Settings

PayloadEncoder = Callable[[Audio, Mapping[str, str]], bytes]  # The second argument is the user properties.


def create_audio_encoder(codec: Codec) -> PayloadEncoder:
    return lambda audio, _properties: encode_audio(audio, codec)


def create_results_encoder(settings: Settings, sensor_id: str) -> PayloadEncoder:
    """Load the model, and return an encoder that tags the audio as the daemon would."""
    # A sensor that sends audio does not spend its memory on ONNX Runtime.
    from sensord.model.segment_results import measure_segments
    from sensord.model.tagger import Tagger

    tagger = Tagger.load(settings.find_custom_model(), settings.device)
    extended_levels = settings.get_sensor(sensor_id).extended_levels

    def encode_segment_results(audio: Audio, properties: Mapping[str, str]) -> bytes:
        metadata, now_ms = Metadata.model_validate(properties), round(time() * 1000)
        context = resolve_time_and_position(metadata, sensor_id, now_ms, audio.duration_s, settings).context
        (segment,) = measure_segments(
            tagger, [(0, audio)], lambda _: context, extended_levels=extended_levels
        )
        return encode_results(segment.results)

    return encode_segment_results
