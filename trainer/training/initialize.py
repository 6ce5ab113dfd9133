"""Network initialization from the statistics of the data and from pretrained weights."""

import numpy as np
import torch

from sensord.util.errors import SettingsError
from trainer.examples.batch import RenderedSource
from trainer.examples.sources import sample_examples
from trainer.examples.task import Task
from trainer.nets.network import Network
from trainer.nets.pretrained import load_pretrained_weights
from trainer.recipe import Recipe

SAMPLE_SIZE = 256
MIN_STANDARD_DEVIATION_DB = 1.0
FRAME_PRIOR_LOGIT, TEACHER_PRIOR_LOGIT = -4.0, -10.0


def initialize_network(recipe: Recipe, task: Task) -> Network:
    """Return a network with the task's feature statistics and tag priors, overridden by `recipe.init`."""
    if unknown_tags := {*recipe.thresholds, *recipe.logit_shift} - set(task.taxonomy.keys):
        raise SettingsError(f"the recipe's tags are not in the data: {', '.join(sorted(unknown_tags))}")
    bands = recipe.front_end.bands
    class_count = task.source.teacher_class_count if isinstance(task.source, RenderedSource) else 0
    network = Network(
        recipe.architecture, bands, task.taxonomy, task.trained_tags, task.single_label, class_count
    )
    examples = sample_examples(task.source, SAMPLE_SIZE)
    frames = np.concatenate([example.features for example in examples])
    network.band_mean.copy_(torch.tensor(frames.mean(0, np.float64)))
    network.band_std.copy_(torch.tensor(frames.std(0, np.float64)).clamp(min=MIN_STANDARD_DEVIATION_DB))
    network.neutral_context.copy_(torch.tensor(task.encoder.neutral))
    if not task.single_label:
        labels = [(example.target * example.mask, example.mask) for example in examples]
        positive_counts, label_counts = np.sum(labels, 0)
        network.shift_logits(torch.tensor((positive_counts + 1) / (label_counts + 2)).logit())
    for head, prior_logit in (
        (network.frame_output, FRAME_PRIOR_LOGIT),
        (network.teacher_output, TEACHER_PRIOR_LOGIT),
    ):
        if head:
            # An output that is never trained stays constant, which gives events at segment resolution.
            torch.nn.init.zeros_(head.weight)
            torch.nn.init.constant_(head.bias, prior_logit)
    if recipe.init:
        load_pretrained_weights(recipe.init, network, recipe.front_end, task.encoder)
    for tower in network.tower_list:
        conv_count = 0
        for layer in tower.trunk:
            conv_count += isinstance(layer, torch.nn.Conv2d)
            layer.requires_grad_(conv_count > recipe.frozen_layers)
    return network
