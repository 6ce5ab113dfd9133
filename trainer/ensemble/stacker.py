"""Iqbal et al.'s second-level classifier: L2 logistic regression on the members' probabilities."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from trainer.data.dataset import Dataset
from trainer.scoring.precision import Floats

MAX_ITERATIONS = 1000
SATURATED_LOGIT = 30.0  # For a tag with only negatives or only positives.


class Stacker(nn.Module):
    """The fitted regression as a module, for export as a model's head."""

    def __init__(self, coefficients: Floats, intercepts: Floats, single_label: bool) -> None:
        super().__init__()
        self.coefficients = torch.tensor(coefficients.T, dtype=torch.float32)
        self.intercepts = torch.tensor(intercepts, dtype=torch.float32)
        self.single_label = single_label

    def forward(self, members: Tensor) -> Tensor:
        """(n, models, keys) -> (n, keys)"""
        logits = members.flatten(1) @ self.coefficients + self.intercepts
        return logits.softmax(1) if self.single_label else logits.sigmoid()

    def predict_probabilities(self, members: Floats) -> Floats:
        return self.forward(torch.tensor(np.nan_to_num(members), dtype=torch.float32)).numpy()


def fit_stacker(members: Floats, dataset: Dataset, weights: Floats, c: float = 1) -> Stacker:
    """Fit on (clips, models, keys). A model's untrained tags are NaN, and get zero coefficients."""
    features = np.nan_to_num(members).reshape(len(members), -1)
    key_count = members.shape[2]
    coefficients, intercepts = np.zeros((key_count, features.shape[1])), np.full(key_count, -SATURATED_LOGIT)
    if dataset.single_label:
        classes = dataset.targets.argmax(axis=1)
        unique = np.unique(classes)
        intercepts[unique[0]] = 0  # With two classes, scikit-learn fits only the second one's logit.
        if len(unique) > 1:
            model = LogisticRegression(C=c, class_weight="balanced", max_iter=MAX_ITERATIONS)
            model.fit(features, classes, weights)
            fitted = unique[-len(model.coef_) :]
            coefficients[fitted], intercepts[fitted] = model.coef_, model.intercept_
    else:
        # Centering changes only the intercepts, and each tag's solver converges in far fewer iterations.
        mean = features.mean(axis=0)
        features -= mean
        for column, rows in enumerate(dataset.mask.T):
            targets = dataset.targets[rows, column]
            coefficients[column], intercepts[column] = _fit_tag(features[rows], targets, weights[rows], c)
        intercepts -= coefficients @ mean
    return Stacker(coefficients, intercepts, dataset.single_label)


def _fit_tag(features: Floats, targets: Floats, weights: Floats, c: float) -> tuple[Floats, float]:
    """Fit on soft labels: a clip is a positive with weight `targets`, and a negative with the remainder."""
    soft_weights = np.stack([weights * (1 - targets), weights * targets])
    absent, present = soft_weights.sum(axis=1)
    if not (absent and present):
        return np.zeros(features.shape[1]), SATURATED_LOGIT if present else -SATURATED_LOGIT
    balanced = soft_weights * (absent + present) / (2 * soft_weights.sum(axis=1, keepdims=True))
    labels, rows = np.nonzero(balanced)
    model = LogisticRegression(C=c, max_iter=MAX_ITERATIONS).fit(
        features[rows], labels, balanced[labels, rows]
    )
    # Balanced weights imply a prior of 0.5. Adding the true log-odds recalibrates the output.
    return model.coef_[0], model.intercept_[0] + np.log(present / absent)
