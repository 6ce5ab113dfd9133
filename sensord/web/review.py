"""The API for labeling captured clips and playing alert excerpts, authenticated by `review_token`."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Response
from pydantic import BaseModel, Field

from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory, LabelConflictError
from sensord.capture.excerpts import Excerpt, ExcerptStore
from sensord.capture.files import ClipNotFoundError
from sensord.capture.split import get_split_at
from sensord.capture.status import DISABLED_STATUS, CaptureStatus
from sensord.settings import Settings
from sensord.util.errors import DatasetError, SettingsError
from sensord.web.access_control import is_valid_token
from sensord.web.review_claims import ClipClaims
from sensord.web.review_media import build_spectrogram, encode_playback_wav

MAX_PAGE_SIZE = 1000
UNKNOWN_STATUS = CaptureStatus("no_audio", "New clips appear as the daemon captures them.")


class LabelRequest(BaseModel, extra="forbid"):
    present: list[str] | None = Field(description="The tags that are present. Null removes the labels.")
    unknown: list[str] = Field([], description="Tags to leave unlabeled. All others are stored as absent.")
    revision: str | None = Field(None, description="The revision that was read. If it is stale, 409.")


class ClaimRequest(BaseModel, extra="forbid"):
    reviewer: str = Field(min_length=1, max_length=64, description="A random id for one browser tab.")
    current: str | None = Field(None, max_length=64, description="Renew the claim on this clip.")
    skipped: list[str] = Field([], description="These are offered last, in this order.")


def create_review_router(
    get_settings: Callable[[], Settings], get_capture_status: Callable[[], CaptureStatus] | None = None
) -> APIRouter:
    """The token is sent in X-Review-Token, a header that browsers never add automatically."""
    settings = get_settings()
    if (token := settings.review_token) and token == settings.http_token:
        raise SettingsError("review_token must differ from http_token, which must not grant access to audio")

    async def check_token(x_review_token: Annotated[str, Header()] = "") -> None:
        if not token:
            raise HTTPException(501, "Set review_token in the daemon's settings, and restart it.")
        if not is_valid_token(unquote_to_bytes(x_review_token), token):
            raise HTTPException(403, "Invalid review token.")

    def get_status() -> CaptureStatus:
        if get_capture_status:
            return get_capture_status()
        return UNKNOWN_STATUS if get_settings().capture.enabled else DISABLED_STATUS

    def is_allowed(record: CapturedClip | Excerpt) -> bool:
        return get_settings().get_sensor(record.sensor_id).capture

    router = APIRouter(dependencies=[Depends(check_token), Depends(_convert_conflicts, scope="function")])
    directory = CaptureDirectory(settings.captures_dir)
    _add_excerpt_routes(router, ExcerptStore(settings.captures_dir), is_allowed)
    _add_queue_routes(router, directory, is_allowed, get_status)
    _add_clip_routes(router, directory, is_allowed)  # Last, because /{name} matches any path.
    return router


def _add_queue_routes(
    router: APIRouter,
    directory: CaptureDirectory,
    is_allowed: Callable[[CapturedClip], bool],
    get_status: Callable[[], CaptureStatus],
) -> None:
    claims = ClipClaims()

    def list_names() -> tuple[list[str], list[str]]:
        """Return the unlabeled names, with corrupt records last, and the labeled names."""
        records = directory.list_by_modification_time()
        clips = [clip for _, _, clip in records if clip and is_allowed(clip)]
        # Names are hashes, so any prefix of this order is an unbiased sample. Retraining skips the gaps.
        unlabeled = sorted((get_split_at(c.recorded_at) == "test", c.name) for c in clips if c.labels is None)
        corrupt_names = [name for name, _, clip in records if clip is None]
        return [name for _, name in unlabeled] + corrupt_names, [
            c.name for c in clips if c.labels is not None
        ]

    @router.get("", name="queue")  # `name` determines the OpenAPI operation ID.
    def get_queue() -> dict[str, object]:
        """The names of the unlabeled clips in review order, and of the labeled clips, newest label first."""
        (waiting, labeled), taxonomy = list_names(), directory.read_taxonomy()
        return {
            "capturing": get_status().cause != "disabled",
            "waiting": waiting,
            "labelled": labeled,
            "tags": taxonomy.keys,
            "parents": taxonomy.parent_indices,
        }

    @router.post("/claim", name="claim")
    def claim_clip(request: ClaimRequest) -> dict[str, object]:
        """Reserve an unlabeled clip that no other reviewer has open. `name` is null if there is none."""
        (waiting, labeled), taxonomy = list_names(), directory.read_taxonomy()
        skip_order = {name: index for index, name in enumerate(request.skipped)}
        waiting.sort(key=lambda name: skip_order.get(name, -1))
        return {
            "name": claims.claim_clip(request.reviewer, waiting, request.current),
            "waiting_count": len(waiting),
            "labelled_count": len(labeled),
            "capture": asdict(get_status()),
            "tags": taxonomy.keys,
            "parents": taxonomy.parent_indices,
        }

    @router.get("/labelled", name="labelled")
    def list_labeled_clips(
        offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 50
    ) -> dict[str, object]:
        """One page of the labeled clips, newest label first."""
        rows = [
            (labeled_at, clip)
            for _, labeled_at, clip in directory.list_by_modification_time()
            if clip and clip.labels is not None and is_allowed(clip)
        ]
        clips = [_serialize_clip(clip) | {"labelled_at": at} for at, clip in rows[offset : offset + limit]]
        return {"total": len(rows), "clips": clips}


def _add_clip_routes(
    router: APIRouter, directory: CaptureDirectory, is_allowed: Callable[[CapturedClip], bool]
) -> None:
    def find_clip(name: str) -> CapturedClip:
        if not is_allowed(clip := directory.read_clip(name)):
            raise ClipNotFoundError(f"Clip {name!r} is withheld, because its sensor has capture = false.")
        return clip

    ClipPath = Annotated[CapturedClip, Depends(find_clip)]  # noqa: N806

    @router.get("/{name}", name="clip")
    def get_clip(clip: ClipPath) -> dict[str, object]:
        """The clip's metadata and labels. If `blind` is true, the model's outputs are omitted."""
        return _serialize_clip(clip)

    @router.get("/{name}/audio", name="audio")
    def get_audio(clip: ClipPath) -> Response:
        """The clip as peak-normalized WAV."""
        return Response(encode_playback_wav(directory.get_audio_path(clip)), media_type="audio/wav")

    @router.get("/{name}/spectrogram", name="spectrogram")
    def get_spectrogram(clip: ClipPath) -> dict[str, object]:
        """The center frequency of each mel band, and (bands, frames) levels scaled from 0 to 255."""
        return build_spectrogram(directory.get_audio_path(clip))

    @router.put("/{name}/labels", name="label")
    def set_labels(clip: ClipPath, request: LabelRequest) -> dict[str, object]:
        """Replace the clip's labels."""
        return _serialize_clip(
            directory.set_labels(clip.name, request.present, request.unknown, request.revision)
        )

    @router.delete("/{name}", name="delete", status_code=204)
    def delete_clip(name: str, revision: str | None = None) -> None:
        """Permanently delete the clip, even a corrupt one. If `revision` is stale, 409."""
        with suppress(ClipNotFoundError):
            directory.delete_clip(name, revision)


def _add_excerpt_routes(
    router: APIRouter, store: ExcerptStore, is_allowed: Callable[[Excerpt], bool]
) -> None:
    def find_excerpt(name: str) -> Excerpt:
        if not is_allowed(excerpt := store.read_excerpt(name)):
            raise ClipNotFoundError(f"Excerpt {name!r} is withheld, because its sensor has capture = false.")
        return excerpt

    ExcerptPath = Annotated[Excerpt, Depends(find_excerpt)]  # noqa: N806

    @router.get("/excerpts", name="excerpts")
    def list_excerpts(
        sensor_id: str,
        start_ms: Annotated[int, Query(alias="from", description="Unix milliseconds.")] = 0,
        end_ms: Annotated[int | None, Query(alias="to", description="Unix milliseconds.")] = None,
    ) -> list[Excerpt]:
        """The audio that alert rules kept and that overlaps the range, sorted by recording time."""
        return list(filter(is_allowed, store.list_excerpts(sensor_id, start_ms, end_ms)))

    @router.get("/excerpts/{name}/audio", name="excerpt_audio")
    def get_excerpt_audio(excerpt: ExcerptPath) -> Response:
        """The excerpt as peak-normalized WAV."""
        return Response(encode_playback_wav(store.get_audio_path(excerpt)), media_type="audio/wav")

    @router.delete("/excerpts/{name}", name="delete_excerpt", status_code=204)
    def delete_excerpt(name: str) -> None:
        """Permanently delete the excerpt."""
        with suppress(ClipNotFoundError, DatasetError):
            store.remove_excerpts([store.read_excerpt(name)])


def _serialize_clip(clip: CapturedClip) -> dict[str, object]:
    # Held-out clips compare the served model with a candidate. Its suggestions would bias their labels.
    is_blind = get_split_at(clip.recorded_at) == "validate"
    if is_blind:
        clip = clip.model_copy(update={"probabilities": {}, "suggested": (), "uncertain_tag": None})
    return clip.model_dump() | {"blind": is_blind, "revision": clip.revision}


async def _convert_conflicts() -> AsyncIterator[None]:
    try:
        yield
    except LabelConflictError as error:
        raise HTTPException(409, str(error)) from None
