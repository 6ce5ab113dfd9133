import numpy as np

from sensord.domain.taxonomy import Taxonomy
from tests.support.labelled import make_dataset
from trainer.scoring.report import write_report

MARKUP = "<img src=x onerror=alert(1)>"


def test_report_renders_all_sections_without_external_requests(tmp_path, page):
    dataset = make_dataset(
        np.eye(3)[[0, 0, 1, 1]], Taxonomy.from_names([MARKUP, "dog", "rare"]), single_label=True
    )
    probabilities = np.array([[0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.1, 0.8, 0.1], [0.2, 0.7, 0.1]])
    history = [
        {"fold": fold, "epoch": epoch, "train_loss": 1 / epoch, "validation_loss": np.nan, "score": 0.5}
        for fold in (0, 1)
        for epoch in (1, 2, 3)
    ]
    write_report(
        tmp_path / "report.html",
        MARKUP,
        dataset,
        probabilities,
        history=history,
        without_context=probabilities[::-1],
        dropped={"0.wav": 0.25, "1.wav": 0, "2.wav": 0.75},
        training=dataset,
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())

    def get_rows(section):
        return [row.split("\t") for row in page.locator(f"#{section} tbody tr").all_inner_texts()]

    assert len(requests) == 1
    assert page.locator("h1").inner_text() == MARKUP
    assert [row[:3] for row in get_rows("scores")] == [
        [MARKUP, "0.875", "0.750"],
        ["without context", "0.625", "0.250"],
    ]
    assert get_rows("tags")[2][:3] == ["coarse.rare", "0 of 4", "no positives"]
    assert get_rows("confusion")[:2] == [[MARKUP, "1", "1", ""], ["dog", "", "2", ""]]
    assert get_rows("dropped") == [["2.wav", "75%", "coarse.dog"], ["0.wav", "25%", f"coarse.{MARKUP}"]]
    assert (page.locator("#training polyline").count(), page.locator("#curves polyline").count()) == (4, 2)
