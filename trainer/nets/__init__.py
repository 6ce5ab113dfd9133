"""The network definition, and initialization from pretrained weights."""
