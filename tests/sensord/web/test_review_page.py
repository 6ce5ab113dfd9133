"""The Review page, in Chromium."""

import os

import pytest
from playwright.sync_api import expect

from sensord.capture.directory import CaptureDirectory
from sensord.capture.excerpts import ExcerptStore
from sensord.capture.split import HELD_OUT_MS, PERIOD_MS
from sensord.capture.status import CaptureStatus
from tests.support.labeling import get_open_clip_name, label_clips, log_in_to_review, send_keys
from tests.support.site import make_tone_audio
from tests.support.web import add_clip, make_engine_entry, run_web_server

TOKEN = "écoute 100%"
HELD_OUT_AT = 200_000 * PERIOD_MS
TRAINING_AT = HELD_OUT_AT + 2 * HELD_OUT_MS
ENGINE, DOG = {"coarse.engine"}, {"coarse.dog"}


@pytest.fixture
def directory(tmp_path):
    directory = CaptureDirectory(tmp_path / "captures")
    for name in "abc":
        add_clip(directory, name, sensor_id="<b>41</b>", recorded_at=TRAINING_AT)
    return directory


@pytest.fixture
def url(directory):
    sensors = {"private": {"capture": False}}
    with run_web_server(state_dir=directory.path.parent, review_token=TOKEN, sensors=sensors) as client:
        yield str(client.base_url)


def read_present_tags(directory):
    return {c.name: c.labels and {tag for tag in c.labels if c.labels[tag]} for c in directory.list_clips()}


def get_selected_tags(page):
    return {
        button.get_attribute("data-tag") for button in page.locator("[data-tag][aria-pressed=true]").all()
    }


def delete_open_clip(page):
    page.once("dialog", lambda dialog: dialog.accept())
    send_keys(page, "Delete")


def test_keyboard_confirms_corrects_undoes_and_deletes(page, url, directory):
    page.goto(f"{url}/#/review")
    page.get_by_label("Review token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator(".failure")).to_have_text("Invalid review token.")
    log_in_to_review(page, url, TOKEN)
    expect(page.locator("#clip h2").first).to_contain_text("Sensor <b>41</b>")
    expect(page.locator("audio")).to_have_js_property("duration", 1)

    send_keys(page, "Enter", "1", "5", "e", "Enter")
    siren = {"coarse.alert-signal", "fine.siren"}
    assert read_present_tags(directory) == {"a": ENGINE, "b": siren, "c": None}

    send_keys(page, "z")
    assert read_present_tags(directory)["b"] is None
    expect(page.locator("#progress")).to_have_text("1 labelled, 2 to go")
    expect(page.locator("#clip h2").first).to_contain_text("Not labelled")
    send_keys(page, "8", "Enter")
    delete_open_clip(page)
    expect(page.locator("main")).to_contain_text("Nothing to label")
    assert read_present_tags(directory) == {"a": ENGINE, "b": siren | DOG}


def test_two_reviewers_get_different_clips_and_see_conflicts(page, open_page, url, directory):
    other_page = open_page()
    log_in_to_review(page, url, TOKEN)
    log_in_to_review(other_page, url, TOKEN)
    assert (get_open_clip_name(page), get_open_clip_name(other_page)) == ("a", "b")
    send_keys(page, "Enter")
    assert get_open_clip_name(page) == "c"

    def relabel_on_other_page(name, *keys):
        other_page.goto(f"{url}/#/review?view=labelled&clip={name}")
        other_page.locator(f"main:not([aria-busy]) #clip[data-name={name}]").wait_for()
        send_keys(other_page, "n", *keys, "Enter")

    relabel_on_other_page("c", "8")
    send_keys(page, "6", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Another reviewer labelled this clip: Dog. Your labels")
    assert get_selected_tags(page) == read_present_tags(directory)["c"] == DOG

    relabel_on_other_page("a", "8")
    send_keys(page, "z")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was undone")
    assert read_present_tags(directory)["a"] == DOG

    directory.set_labels("a", ["coarse.music"])
    delete_open_clip(page)
    expect(page.get_by_role("alert")).to_contain_text("It was not deleted")
    assert read_present_tags(directory)["a"] == {"coarse.music"}


@pytest.mark.parametrize("has_touch", [False, True])
def test_second_confirm_does_not_save_unheard_clip(open_page, url, directory, has_touch):
    page = open_page(has_touch=has_touch, viewport={"width": 390, "height": 700})
    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")
    log_in_to_review(page, url, TOKEN)
    button = page.get_by_role("button", name="Confirm")
    for _ in range(2):
        button.tap(force=True) if has_touch else page.keyboard.press("Enter")
        page.locator("main:not([aria-busy]) #clip[data-name=b]").wait_for()
    assert read_present_tags(directory) == {"a": ENGINE, "b": None, "c": None}
    page.locator("audio").evaluate("audio => audio.currentTime = 1")
    expect(button).to_be_enabled()


def test_previous_clip_playback_does_not_enable_confirm_for_next_clip(page, url, directory):
    def end_playback_and_continue(route):
        page.locator("audio").evaluate("""audio => new Promise((resolve) => {
            audio.addEventListener("seeked", () => resolve());
            audio.currentTime = audio.duration;
        })""")
        route.continue_()

    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")
    log_in_to_review(page, url, TOKEN)
    expect(page.locator("audio")).to_have_js_property("duration", 1)
    page.route("**/review/b/spectrogram*", end_playback_and_continue)
    send_keys(page, "Enter", "Enter")
    assert read_present_tags(directory) == {"a": ENGINE, "b": None, "c": None}


def test_enter_after_delete_dialog_does_not_save_unheard_clip(page, url, directory):
    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")
    log_in_to_review(page, url, TOKEN)
    delete_open_clip(page)
    send_keys(page, "Enter")
    assert read_present_tags(directory) == {"b": None, "c": None}


def test_put_with_misspelled_field_is_400_and_keeps_labels(page, url, directory):
    def misspell_present_field(route):
        route.continue_(post_data=route.request.post_data.replace('"present"', '"presnt"'))

    original = directory.set_labels("a", DOG)
    log_in_to_review(page, url, TOKEN)
    page.goto(f"{url}/#/review?view=labelled&clip=a")
    page.locator("main:not([aria-busy]) #clip[data-name=a]").wait_for()
    page.route("**/review/a/labels*", misspell_present_field)
    with page.expect_response("**/review/a/labels*") as response_info:
        send_keys(page, "1", "Enter")
    assert (response_info.value.request.method, response_info.value.status) == ("PUT", 400)
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    assert directory.read_clip("a") == original


def test_opted_out_sensor_clip_is_not_queued_and_does_not_play(page, url, directory):
    add_clip(directory, "0", sensor_id="private", recorded_at=TRAINING_AT)  # Sorts first in the queue.
    assert label_clips(page, url, TOKEN, lambda _: DOG) == 3
    expect(page.locator("#progress")).to_have_text("3 labelled, 0 to go")
    assert read_present_tags(directory) == {"0": None, "a": DOG, "b": DOG, "c": DOG}

    page.goto(f"{url}/#/review?view=labelled&clip=0")
    expect(page.locator(".empty")).to_contain_text("withheld, because its sensor has capture = false")
    expect(page.get_by_role("button", name="Play")).to_be_disabled()
    expect(page.locator("audio")).to_have_js_property("currentSrc", "")
    audio_statuses = page.evaluate("""async () => {
        const { requestReview } = await import("./static/review-api.js");
        const responses = ["a", "0"].map((name) => requestReview(`/${name}/audio`).catch((error) => error));
        return (await Promise.all(responses)).map(({ status }) => status);
    }""")
    assert audio_statuses == [200, 404]


def test_keys_work_after_click_on_audio_bar_and_failure_is_visible(page, url, directory):
    page.set_viewport_size({"width": 390, "height": 500})
    log_in_to_review(page, url, TOKEN)
    for name, x in [("a", 25), ("b", 170)]:  # The play button, then the seek bar.
        page.locator("audio").click(position={"x": x, "y": 18})
        send_keys(page, "8", "Enter")
        assert read_present_tags(directory)[name] == ENGINE | DOG

    page.locator('[data-tag="coarse.dog"]').click()
    assert page.evaluate("scrollY") > 200
    (directory.path / "format.json").write_text("{}")
    send_keys(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert get_selected_tags(page) == ENGINE | DOG


def test_undo_passes_deleted_clip(page, url, directory):
    assert label_clips(page, url, TOKEN, lambda _: DOG) == 3
    directory.delete_clip("c")
    send_keys(page, "z")
    assert (get_open_clip_name(page), read_present_tags(directory)) == ("b", {"a": DOG, "b": None})
    delete_open_clip(page)
    send_keys(page, "z")
    assert (get_open_clip_name(page), read_present_tags(directory)) == ("a", {"a": None})


def test_damaged_clips_can_be_deleted(page, url, directory):
    (directory.path / "audio/a.flac").write_bytes(b"fLaC garbage")
    (directory.path / "audio/b.flac").unlink()
    (directory.path / "clips/c.json").write_text("{")
    log_in_to_review(page, url, TOKEN)
    for cause in ("a.flac is corrupt", "b.flac is missing", "c.json is corrupt"):
        expect(page.locator(".empty")).to_contain_text(cause)
        expect(page.get_by_role("button", name="Confirm")).to_be_disabled()
        delete_open_clip(page)
    assert not [*directory.path.glob("audio/*"), *directory.path.glob("clips/*")]


def test_labeled_clips_are_listed_newest_first_and_correction_is_undone_exactly(page, url, directory):
    original = directory.set_labels("a", DOG, unknown_tags=["coarse.music"])
    directory.set_labels("b", [])
    os.utime(directory.path / "clips/b.json", (1, 1))
    add_clip(directory, "withheld", sensor_id="private")
    directory.set_labels("withheld", [])
    log_in_to_review(page, url, TOKEN)
    page.get_by_role("link", name="Labelled").click()
    expect(page.locator(".labeled-clips strong")).to_have_text(["Dog", "No tags"])

    page.locator(".labeled-clips a").first.click()
    page.locator("main:not([aria-busy]) #clip[data-name=a]").wait_for()
    send_keys(page, "n", "1")
    expect(page.locator("#clip h2").first).to_contain_text("Changed, not saved")
    send_keys(page, "Enter")
    assert (get_open_clip_name(page), read_present_tags(directory)["a"]) == ("b", ENGINE)
    send_keys(page, "z")
    assert (directory.read_clip("a"), get_selected_tags(page)) == (original, DOG)
    page.reload()
    page.locator("#clip[data-name=a]").wait_for()


def test_held_out_clip_is_shown_without_suggestions(page, url, directory):
    add_clip(directory, "0", recorded_at=HELD_OUT_AT, reason="uncertain", uncertain_tag="coarse.engine")
    log_in_to_review(page, url, TOKEN)
    assert (get_open_clip_name(page), get_selected_tags(page)) == ("0", set())
    assert not any(text in page.locator("#clip").inner_text() for text in ("0.60", "Unsure"))


def test_empty_page_shows_cause_and_opens_new_clip(page, tmp_path):
    status = CaptureStatus("speech_filter", "The speech filter has excluded all 7 segments.")
    page.clock.install()
    with run_web_server(state_dir=tmp_path, review_token=TOKEN, get_capture_status=lambda: status) as client:
        log_in_to_review(page, str(client.base_url), TOKEN)
        expect(page.locator(".empty")).to_contain_text(status.detail)
        add_clip(CaptureDirectory(tmp_path / "captures"), "new")
        page.clock.fast_forward(3000)
        expect(page.locator("#clip[data-name=new]")).to_be_visible()


def test_mouse_labeling_skips_expired_clip(page, url, directory):
    def get_present_tags(name):
        directory.delete_clip("b")
        return {"a": ["fine.jackhammer"], "c": []}[name]

    assert label_clips(page, url, TOKEN, get_present_tags) == 2
    assert read_present_tags(directory) == {"a": {"coarse.machinery-impact", "fine.jackhammer"}, "c": set()}


def test_excerpts_ask_for_token_and_play(page, url, directory):
    for at in (10_000, 20_000, 90_000):
        entry = make_engine_entry(at=at, identity=str(at))
        ExcerptStore(directory.path).add_excerpt(entry, make_tone_audio(0, 500))
    page.goto(f"{url}/#/review")
    page.get_by_label("Review token").wait_for()
    page.evaluate("""async () => {
        const { renderExcerpts } = await import("./static/review-excerpts.js");
        const element = renderExcerpts("41", 20_000, 30_000, "UTC", new AbortController().signal);
        document.querySelector("main").replaceChildren(element);
    }""")
    page.locator(".excerpts").get_by_label("Review token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator(".excerpts button")).to_have_text(["▶ 00:00:10", "▶ 00:00:20"])
    page.locator(".excerpts button").last.click()
    expect(page.locator("audio")).to_have_js_property("duration", 0.5)


def test_page_explains_how_to_enable_review(page):
    with run_web_server() as client:
        page.goto(f"{client.base_url}/#/review")
        expect(page.locator("main")).to_contain_text("Set review_token")
