"""Loss functions. Logits, targets and masks are (n, keys)."""

import torch
from torch import Tensor, xlogy
from torch.nn.functional import binary_cross_entropy_with_logits

from trainer.examples.batch import Batch
from trainer.nets.network import Network, NetworkOutputs

# Softening both sides exposes the teacher's ranking of its many unlikely classes.
TEACHER_TEMPERATURE = 2.0
TEACHER_LOSS_WEIGHT = 0.15


def compute_training_loss(network: Network, outputs: NetworkOutputs, batch: Batch) -> Tensor:
    """Return the tags' loss, plus those of the frame labels and the teachers' classes if there are any."""
    loss = compute_batch_loss(network, outputs.logits, batch.target, batch.mask, batch.weight)
    if outputs.frame_logits is not None and batch.frame_labels.numel():
        logits, labels = outputs.frame_logits.flatten(0, 1), batch.frame_labels.flatten(0, 1)
        weight = batch.weight.repeat_interleave(outputs.frame_logits.shape[1])
        loss = loss + compute_batch_loss(network, logits, labels.nan_to_num(), ~labels.isnan(), weight)
    if outputs.teacher_logits is not None and batch.teacher_logits.numel():
        logits, target = (
            each / TEACHER_TEMPERATURE for each in (outputs.teacher_logits, batch.teacher_logits)
        )
        loss = loss + TEACHER_LOSS_WEIGHT * _compute_binary_divergence(logits, target.sigmoid()).sum(1).mean()
    return loss


def compute_batch_loss(
    network: Network, logits: Tensor, target: Tensor, mask: Tensor, weight: Tensor
) -> Tensor:
    """Return the masked cross-entropy: the mean over the coarse tags plus the mean over the fine tags."""
    if network.single_label:
        return (-(target * mask * logits.log_softmax(1)).sum(1) * weight).mean()
    losses = binary_cross_entropy_with_logits(logits, target, reduction="none") * mask * weight[:, None]
    return torch.stack([level.mean() for level in torch.split(losses, network.level_sizes, 1)]).sum()


def compute_tag_losses(network: Network, logits: Tensor, target: Tensor) -> Tensor:
    """Return the (n, keys) KL divergence, which unlike cross-entropy is 0 for a matched soft target."""
    if network.single_label:
        return xlogy(target, target) - target * logits.log_softmax(1)
    return _compute_binary_divergence(logits, target)


def _compute_binary_divergence(logits: Tensor, target: Tensor) -> Tensor:
    entropy = -xlogy(target, target) - xlogy(1 - target, 1 - target)
    return binary_cross_entropy_with_logits(logits, target, reduction="none") - entropy
