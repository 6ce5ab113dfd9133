"""Sampling and storage of audio clips for labeling."""
