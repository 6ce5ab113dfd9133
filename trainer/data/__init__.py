"""Labeled audio: dataset readers, cross-validation folds and the feature cache."""
