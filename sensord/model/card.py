"""Reading the sections of a model's Markdown card."""

import re

from sensord.model.archive import CARD_FILENAME, ModelFile

LICENSE_HEADING = "## Licence"  # Existing cards have this heading, so it must not change.
UNKNOWN_LICENSE = "None is stated. The terms of the training data, and of any starting weights, apply."
SCORES_SECTION_PATTERN = re.compile(r"^## Scores.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)


def read_card(model: ModelFile, name: str = CARD_FILENAME) -> str:
    """Return the card's text, or "" if the model has none."""
    return model.files.get(name, b"").decode(errors="replace")


def extract_license(model: ModelFile) -> str:
    """Return the distinct license paragraphs of a model's card and of the cards nested in the model."""
    cards = [read_card(model, name) for name in sorted(model.files) if name.endswith(CARD_FILENAME)]
    paragraphs = (text.strip() for card in cards for text in card.partition(LICENSE_HEADING)[2].split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) or UNKNOWN_LICENSE


def extract_scores(model: ModelFile) -> str:
    """Return the card's sections whose heading starts with "Scores", or "" if it has none."""
    return "\n\n".join(section.strip() for section in SCORES_SECTION_PATTERN.findall(read_card(model)))
