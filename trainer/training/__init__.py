"""The training loop, with its losses, augmentation and checkpoints."""
