import pytest
from typer.testing import CliRunner

from sensord.util.errors import SettingsError
from trainer.cli import app
from trainer.recipe import list_builtin_recipes, load_recipe

# Table 4: thresholded targets, loss monitor, mixup, two towers.
TABLE_4 = ["nnny", "ynny", "nnyy", "ynyy", "nnyy", "ynyy", "yyyy", "nnny", "ynny", "nnyn", "ynyn"]
SUBMISSIONS = {
    1: dict(enumerate([0.08, 0.08, 0.08, 0.08, 0.04, 0.08, 0.04, 0.04, 0.32, 0.08, 0.08], 1)),
    2: {2: 0.15, 4: 0.15, 6: 0.15, 7: 0.05, 9: 0.35, 11: 0.15},
    3: {2: 0.4, 8: 0.2, 9: 0.4},
    4: {2: 0.2, 4: 0.2, 6: 0.2, 9: 0.2, 11: 0.2},
}


def test_builtin_recipes_load_and_have_descriptions():
    listing = CliRunner().invoke(app, ["recipes"]).output
    for name in list_builtin_recipes():
        assert load_recipe(name).description
        assert f"{name} " in listing


@pytest.mark.parametrize(("number", "flags"), list(enumerate(TABLE_4, 1)))
def test_liu_recipes_match_tables_2_and_4(number, flags):
    recipe = load_recipe(f"liu-{number}")
    actual = recipe.target_threshold, recipe.loss_monitor, recipe.mixup == 1, recipe.network.towers == 2
    assert "".join("y" if flag else "n" for flag in actual) == flags
    assert recipe.drop_empty == bool(recipe.target_threshold)
    assert (recipe.batch_size, recipe.learning_rate, recipe.decay, recipe.context) == (32, 1e-3, 0.9, "raw")


@pytest.mark.parametrize("number", SUBMISSIONS)
def test_liu_submissions_have_published_weights(number):
    recipe = load_recipe(f"liu-submission-{number}")
    actual = dict(zip((member.name for member in recipe.members), recipe.weights, strict=True))
    assert actual == {f"liu-{model}": weight for model, weight in SUBMISSIONS[number].items()}


def test_assignments_apply_to_members_and_preserve_variants():
    members = load_recipe("liu-submission-1", ["width=0.25", "seed=7", "network.dropout = 0.2"]).members
    assert {(member.width, member.seed, member.network.dropout) for member in members} == {(0.25, 7, 0.2)}
    assert len({member.variant for member in members}) == 11
    assert members[1] == load_recipe("liu-2", ["width=0.25", "seed=7", "network.dropout=0.2"])


def test_assignments_parse_lists_booleans_and_tag_keys():
    recipe = load_recipe(
        "liu-1", ["network.channels=[8,16]", "spec_augment=true", "thresholds.coarse.dog=0.2"]
    )
    assert (recipe.network.channels, recipe.spec_augment) == ((8, 16), True)
    assert recipe.thresholds == {"coarse.dog": 0.2}


def test_load_recipe_allows_empty_bands_with_init():
    assert load_recipe("edge", ["front_end.bands=256", "init=model.zip"]).front_end.has_empty_bands


def test_load_recipe_resolves_paths_relative_to_file(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "edge"\ntaxonomy = "tags.toml"\nnetwork.dropout = 0.3')
    (tmp_path / "My site (v2).toml").write_bytes(b'\xef\xbb\xbfextends = "base.toml"\r\nepochs = 3\r\n')
    recipe = load_recipe(tmp_path / "My site (v2).toml")
    assert (recipe.name, recipe.epochs, recipe.taxonomy) == ("My-site-v2", 3, tmp_path / "tags.toml")
    assert (recipe.network.dropout, recipe.network.stem) == (0.3, 2)


@pytest.mark.parametrize("name", ["edge", "liu-7", "liu-submission-3", "starter"])
def test_recipes_command_output_round_trips(name, tmp_path):
    (tmp_path / f"{name}.toml").write_text(CliRunner().invoke(app, ["recipes", name]).output)
    assert load_recipe(tmp_path / f"{name}.toml") == load_recipe(name)


@pytest.mark.parametrize(
    ("name", "assignment", "cause"),
    [
        ("edge", "epoch=3", r"epoch: unknown key \(did you mean epochs\?\)"),
        ("edge", "network.droput=0.1", "did you mean network.dropout"),
        ("edge", "epochs", "KEY=VALUE"),
        ("edge", "width=0,5", "width: .*number"),
        ("edge", "width=nan", "width"),
        ("edge", "front_end.frames=8", "empty feature map"),
        ("edge", "front_end.bands=256", "fewer bands or a longer window"),
        ("edge", "network.channels=[8]", "pools gives 5"),
        ("liu-submission-3", "weights=[1,2]", "each of 3 members"),
        ("liu-submission-3", "epochs=0", "^invalid recipe liu-2: epochs: [^;]*$"),
        ("liu-submission-3", "combine=stack", "folds to 2"),
        ("liu-submission-3", "variant=1", "set seed instead"),
        ("liu-12", "seed=1", "trainer recipes"),
    ],
)
def test_load_recipe_reports_cause_of_invalid_recipe(name, assignment, cause):
    with pytest.raises(SettingsError, match=cause):
        load_recipe(name, [assignment])


@pytest.mark.parametrize("text", ['extends = "loop.toml"', 'members = ["loop.toml"]'])
def test_load_recipe_rejects_circular_reference(text, tmp_path):
    (tmp_path / "loop.toml").write_text(text)
    with pytest.raises(SettingsError, match="includes itself"):
        load_recipe(tmp_path / "loop.toml")
