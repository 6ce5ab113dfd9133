import zipfile

import pytest

from sensord.audio.frontend import FrontEnd
from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from sensord.model.manifest import Manifest, Member


@pytest.mark.parametrize("schema", [Manifest, Member, FrontEnd])
def test_every_stored_field_has_explicit_key(schema):
    assert all(field.alias for field in schema.model_fields.values())


def test_rewritten_starter_has_identical_manifest_and_id(tmp_path):
    starter, path = read_model(STARTER_MODEL_PATH), tmp_path / "model.zip"
    write_model(path, starter.manifest, starter.files)
    with zipfile.ZipFile(STARTER_MODEL_PATH) as original, zipfile.ZipFile(path) as rewritten:
        assert rewritten.read("manifest.json") == original.read("manifest.json")
    assert read_model(path).id == starter.id
