"""The layer that makes coarse and fine probabilities consistent."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from sensord.domain.taxonomy import Taxonomy
from trainer.recipe import Fusion


class HierarchyFusion(nn.Module):
    """Combines each coarse tag with its most probable child, then clips the children to the result."""

    def __init__(self, taxonomy: Taxonomy, trained_tags: Collection[str], fusion: Fusion = "bound") -> None:
        super().__init__()
        self.fusion, self.level_sizes = fusion, [len(taxonomy.coarse), len(taxonomy.fine)]
        is_trained = torch.tensor([key in trained_tags for key in taxonomy.keys])
        is_coarse_trained, is_fine_trained = torch.split(is_trained, self.level_sizes)
        parent_indices = torch.tensor(taxonomy.parent_indices, dtype=torch.long)
        is_child = parent_indices == torch.arange(len(taxonomy.coarse))[:, None]  # (coarse, fine)
        is_specific = torch.tensor([not code.endswith("-X") for code in taxonomy.fine], dtype=torch.bool)
        trained_children = is_child & is_fine_trained
        # If a child is untrained, low probabilities of its siblings must not lower the parent's.
        has_all_children = trained_children.any(1) & ~(is_child & is_specific & ~is_fine_trained).any(1)
        self.trained_children = nn.Buffer(trained_children.float(), persistent=False)
        self.has_all_children = nn.Buffer(has_all_children, persistent=False)
        self.is_untrained = nn.Buffer(~is_coarse_trained, persistent=False)
        self.parent_indices = nn.Buffer(parent_indices, persistent=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        """(n, keys) -> (n, keys)"""
        if not self.level_sizes[1]:
            return probabilities
        coarse, fine = torch.split(probabilities, self.level_sizes, 1)
        child = (fine[:, None] * self.trained_children).amax(2)
        coarse = torch.where(self.is_untrained, child, coarse)
        if self.fusion == "max":
            coarse = torch.maximum(coarse, child)
        elif self.fusion != "bound":
            child = torch.where(self.has_all_children, child, torch.maximum(coarse, child))
            coarse = (coarse + child) / 2 if self.fusion == "mean" else (coarse * child).sqrt()
        return torch.cat([coarse, torch.minimum(fine, coarse.index_select(1, self.parent_indices))], 1)
