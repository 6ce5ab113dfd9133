"""Parses an MQTT message, binary or JSON, into a segment: sensor id, metadata, audio and identity."""

import binascii
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import pybase64
import xxhash
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from sensord.domain.entry import Entry, Rejection, build_entry
from sensord.domain.results import SegmentResults
from sensord.ingest.metadata import MAX_ID_LENGTH, Metadata, TimeAndPosition
from sensord.ingest.results import RESULTS_SIGNATURE
from sensord.settings.fleet import FieldName, InputSettings
from sensord.util.errors import SegmentRejectedError

MAX_PAYLOAD_BYTES = 92 * 2**20  # 64 MiB of audio in base64 with line breaks, plus metadata.
MAX_METADATA_BYTES = 2**20

FIELD_NAMES: tuple[FieldName, ...] = get_args(FieldName)
# Identity format version 1 hashes these keys in this order. Any change invalidates the deduplication
# markers in Redis, so a new metadata field must not be added here.
IDENTITY_FIELDS = (
    "sensor_id", "segment_id", "recorded_at", "year", "week", "day", "hour", "latitude", "longitude",
    "borough", "block", "seq", "boot_id", "encoding", "sample_rate", "channels",
)  # fmt: skip
BOM = b"\xef\xbb\xbf"
JSON_START_PATTERN = re.compile(rb"(?:%b)?\s{0,1000}\{" % BOM)
# Raw PCM starts with "{" with probability 1/256, so where PCM is expected JSON needs a complete first key.
JSON_FIRST_KEY_PATTERN = re.compile(JSON_START_PATTERN.pattern + rb'\s{0,1000}"[ -~]{1,100}?"\s{0,1000}:')
STRING_VALUE_START_PATTERN = re.compile(rb':\s*"')
AUDIO_PLACEHOLDER = "\ufffc"
URL_SAFE_TRANSLATION = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, slots=True)
class Message:
    """An MQTT message. `nonce` is equal on a redelivery, and differs when the same bytes are republished."""

    topic: str
    payload: bytes
    properties: Mapping[str, str] = field(default_factory=dict)
    received_at: int = 0  # Unix milliseconds.
    nonce: bytes = field(default_factory=lambda: os.urandom(8))
    queued_since: int | None = None  # For a message from a backlog, its earliest possible publication time.


@dataclass(frozen=True, slots=True)
class Segment:
    """A parsed message, with its audio still encoded. `identity` is its deduplication key."""

    sensor_id: str
    segment_id: str
    identity: str
    metadata: Metadata
    audio: bytes
    input_settings: InputSettings = field(default_factory=InputSettings, compare=False)

    @property
    def is_results(self) -> bool:
        """Whether `audio` is the payload of a results-only sensor, for `decode_results`."""
        return self.audio.startswith(RESULTS_SIGNATURE)


def parse_message(message: Message, inputs: Sequence[InputSettings]) -> Segment:
    """Parse `message` with the first of `inputs` that matches its topic. Raises SegmentRejectedError."""
    input_settings, topic_sensor_id = match_topic(message.topic, inputs)
    if input_settings is None:
        raise SegmentRejectedError("unknown_topic", "the topic matches none of the [[inputs]]")
    values: dict[Any, Any] = {
        **input_settings.defaults,
        **_extract_fields(message.properties, input_settings),
    }
    audio = message.payload
    if (JSON_FIRST_KEY_PATTERN if "encoding" in values else JSON_START_PATTERN).match(message.payload):
        json_values, audio = _parse_json_payload(message.payload, input_settings)
        values |= json_values
    if audio.startswith(RESULTS_SIGNATURE):
        if not input_settings.accept_results:
            detail = (
                "the sensor sent results instead of audio: set accept_results = true in its [[inputs]] table"
            )
            raise SegmentRejectedError("results_not_accepted", detail)
        values.pop("encoding", None)
    metadata = _validate_metadata(values)
    sensor_id = _resolve_sensor_id(topic_sensor_id, metadata.sensor_id)
    return build_segment(
        metadata.model_copy(update={"sensor_id": sensor_id}), audio, message.nonce, input_settings
    )


def build_segment(metadata: Metadata, audio: bytes, nonce: bytes, input_settings: InputSettings) -> Segment:
    """Return the segment with its identity. `metadata.sensor_id` must be set."""
    sensor_id = metadata.sensor_id or ""
    content_hash = _hash_content(metadata, audio)
    identity = content_hash if metadata.has_distinguishing_field else content_hash + nonce.hex()
    return Segment(sensor_id, metadata.segment_id or content_hash, identity, metadata, audio, input_settings)


def build_segment_entry(
    segment: Segment, results: SegmentResults, resolved: TimeAndPosition, received_at: int
) -> Entry:
    """Return the entry of a segment, whether the daemon, a sensor or `sensord import` tagged it."""
    return build_entry(
        results.measurement,
        sensor_id=segment.sensor_id,
        segment_id=segment.segment_id,
        identity=segment.identity,
        recorded_at=resolved.recorded_at,
        received_at=received_at,
        timezone=resolved.timezone,
        duration_s=results.duration_s,
        model=results.model,
        thresholds=results.thresholds,
        flags=results.flags + resolved.flags,
        dropouts_s=results.dropouts_s,
        calibration_db=resolved.calibration_db,
        latitude=resolved.context.latitude,
        longitude=resolved.context.longitude,
        seq=segment.metadata.seq,
        boot_id=segment.metadata.boot_id,
    )


def build_rejection(
    message: Message,
    error: SegmentRejectedError,
    inputs: Sequence[InputSettings],
    segment: Segment | None = None,
) -> Rejection:
    """Return the record of a message that cannot be tagged. Pass `segment` if parsing succeeded."""
    sensor_id = segment.sensor_id if segment else match_topic(message.topic, inputs)[1] or ""
    identity = (
        segment.identity if segment else xxhash.xxh3_128_hexdigest(message.payload) + message.nonce.hex()
    )
    return Rejection(
        sensor_id=sensor_id[:MAX_ID_LENGTH],
        topic=message.topic[: 4 * MAX_ID_LENGTH],
        reason=error.reason,
        detail=error.detail,
        received_at=message.received_at,
        identity=identity,
    )


def _hash_content(metadata: Metadata, audio: bytes) -> str:
    fields = {name: getattr(metadata, name) for name in IDENTITY_FIELDS}
    digest = xxhash.xxh3_128(to_json(fields, inf_nan_mode="null"))
    digest.update(audio)
    return digest.hexdigest()


def match_topic(topic: str, inputs: Sequence[InputSettings]) -> tuple[InputSettings | None, str | None]:
    """Return the first input that matches `topic`, and the sensor id in the topic."""
    for input_settings in inputs:
        if match := input_settings.topic_regex.fullmatch(topic):
            return input_settings, match.groupdict().get("sensor_id")
    return None, None


def _extract_fields(document: Mapping[str, Any], input_settings: InputSettings) -> dict[str, Any]:
    """Return the non-empty fields by canonical name. A dotted source name may be a path into objects."""
    values: dict[str, Any] = {}
    for name in FIELD_NAMES if document else ():
        source_name = input_settings.fields.get(name, name)
        value = document.get(source_name)
        if value is None and "." in source_name:
            value = document
            for key in source_name.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
        if value not in (None, "", "null"):
            values[name] = value
    return values


def _validate_metadata(values: Mapping[Any, Any]) -> Metadata:
    try:
        return Metadata.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error["msg"].removeprefix("Value error, ")
        detail = f"{first_error['loc'][0]} is {reprlib.repr(first_error['input'])}: {cause}"
        raise SegmentRejectedError("bad_metadata", detail) from None


def _resolve_sensor_id(topic_id: str | None, metadata_id: str | None) -> str:
    sensor_id = metadata_id if topic_id is None else topic_id
    if not sensor_id or len(sensor_id) > MAX_ID_LENGTH:
        raise SegmentRejectedError("bad_sensor_id", f"sensor_id must have 1 to {MAX_ID_LENGTH} characters")
    if metadata_id not in (None, sensor_id):
        detail = f"sensor_id is {metadata_id!r} in the metadata, but {sensor_id!r} in the topic"
        raise SegmentRejectedError("sensor_mismatch", detail)
    return sensor_id


def _parse_json_payload(payload: bytes, input_settings: InputSettings) -> tuple[dict[str, Any], bytes]:
    """Return the fields and the audio. The parser skips the audio string, for speed and bounded memory."""
    view = memoryview(payload)
    start, end = _find_audio_string(payload)
    if len(payload) - (end - start) > MAX_METADATA_BYTES:
        detail = "the JSON is truncated, or exceeds 1 MiB excluding one base64 string"
        raise SegmentRejectedError("bad_json", detail)
    text = b"".join((view[:start], AUDIO_PLACEHOLDER.encode(), view[end:])) if end else payload
    values = _extract_fields(_load_json(text.removeprefix(BOM)), input_settings)
    if end and values.get("audio") != AUDIO_PLACEHOLDER and len(payload) <= MAX_METADATA_BYTES:
        values = _extract_fields(_load_json(payload.removeprefix(BOM)), input_settings)
    encoded = values.pop("audio", None)
    if not isinstance(encoded, str):
        name = input_settings.fields.get("audio", "audio")
        raise SegmentRejectedError("no_audio", f"the JSON requires a field {name!r} with the audio in base64")
    try:
        return values, _decode_base64(view[start:end] if encoded == AUDIO_PLACEHOLDER else encoded.encode())
    except binascii.Error:
        raise SegmentRejectedError("bad_base64", "the audio is not valid base64") from None


def _find_audio_string(payload: bytes) -> tuple[int, int]:
    """Return the offsets of a string value that is over half of the payload, or (0, 0)."""
    for match in STRING_VALUE_START_PATTERN.finditer(payload, 0, MAX_METADATA_BYTES):
        end = payload.find(b'"', match.end())
        if end - match.end() > len(payload) // 2 and payload[end - 1] != ord("\\"):
            return match.end(), end
    return 0, 0


def _load_json(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise SegmentRejectedError("bad_json", f"the payload is not valid JSON: {error}") from None


def _decode_base64(encoded: bytes | memoryview) -> bytes:
    try:
        return pybase64.b64decode(encoded, validate=True)
    except binascii.Error:
        # Also accept JSON escapes, a data URL, line breaks, the URL-safe alphabet and missing padding.
        text = bytes(encoded)
        if b"\\" in text:
            text = _load_json(b'"%b"' % text).encode()
        text = text[text.find(b";base64,", 0, 100) + 8 :] if text.startswith(b"data:") else text
        text = text.translate(URL_SAFE_TRANSLATION, b" \t\r\n")
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
