"""Metrics, prediction files and run reports. This package does not import torch."""
