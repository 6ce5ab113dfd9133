from dataclasses import replace

import numpy as np

from tests.support.training import load_tiny_recipe
from trainer.data.read import read_dataset
from trainer.examples.task import build_dataset_tasks
from trainer.pipelines.results import compute_exclusion_rates
from trainer.training.loop import train_network
from trainer.training.loss_monitor import select_high_loss_examples


def make_typical_losses(example_count=200):
    """Return low losses, targets and a mask for one common tag and one rare tag."""
    targets = np.column_stack([np.arange(example_count) % 2, np.arange(example_count) < 10]).astype(
        np.float32
    )
    return np.random.default_rng(0).uniform(0, 0.2, targets.shape), targets, np.ones(targets.shape, bool)


def test_select_high_loss_examples_returns_outliers_in_descending_order():
    losses, targets, mask = make_typical_losses()
    assert not select_high_loss_examples(losses, targets, mask, 0.1).size
    losses[[50, 51, 52], 0], mask[52, 0] = [2, 3, 9], False
    assert select_high_loss_examples(losses, targets, mask, 0.1).tolist() == [51, 50]


def test_select_high_loss_examples_keeps_rare_class_with_uniformly_high_loss():
    losses, targets, mask = make_typical_losses()
    losses[:10, 1] += 4
    assert not select_high_loss_examples(losses, targets, mask, 0.1).size


def test_select_high_loss_examples_limits_fraction_overall_and_per_tag():
    losses, targets, mask = make_typical_losses()
    losses[:60, 0] += np.linspace(9, 3, 60)
    selected = select_high_loss_examples(losses, targets, mask, 0.1)
    assert (len(selected), np.count_nonzero(selected < 10)) == (20, 1)


def test_loss_monitor_excludes_mislabeled_clips_under_mixup(sonyc_directory, feature_cache, tmp_path):
    dataset, mislabeled_rows = read_dataset(sonyc_directory), [8, 21]
    targets = dataset.targets.copy()
    targets[mislabeled_rows, 0] = 1 - targets[mislabeled_rows, 0]
    is_labeled = dataset.labeled & (
        np.array(dataset.taxonomy.keys) != "coarse.dog"
    )  # It has no audio signal.
    recipe = load_tiny_recipe(
        "liu-7",
        "epochs=14",
        "learning_rate=0.01",
        "network.towers=1",
        "monitor_warmup=0.5",
        "drop_empty=false",
    )
    tasks = build_dataset_tasks(
        recipe, replace(dataset, labels=np.where(is_labeled, targets, np.nan)), feature_cache
    )
    result = train_network(recipe, tasks[0], tmp_path)
    exclusion_rates = compute_exclusion_rates(tasks, [result])
    assert set(sorted(exclusion_rates, key=exclusion_rates.get)[-2:]) == {"8.wav", "21.wav"}
    assert [row["examples"] for row in result.history] == [48] * 7 + [
        48 - len(indices) for indices in result.excluded_indices
    ]
