"""The trainer's command line."""

import logging

from sensord.cli import create_lazy_app

app = create_lazy_app(
    "trainer.commands",
    "Build the models that sensord serves.",
    {
        "recipes": "List the built-in recipes, or show one in full.",
        "train": "Train a recipe on labeled audio, and write model.zip.",
        "predict": "Write a model's predictions for a dataset as CSV.",
        "evaluate": "Score predictions against verified labels.",
        "fuse": "Combine models or predictions by a weighted geometric mean.",
        "stack": "Combine cross-validated runs by logistic regression.",
        "relabel": "Correct or promote unverified labels from out-of-fold predictions.",
        "mix": "Mix events into backgrounds to generate labeled scenes.",
        "distill": "Distill a model or an ensemble into one small network.",
        "add-tag": "Add a tag to a model from about 20 examples.",
        "retrain": "Fine-tune the deployed model on new labels, and promote it if it scores higher.",
        "rollback": "Restore the previous model.",
    },
    extra="train",
)

logging.basicConfig(format="%(message)s")
logging.getLogger("trainer").setLevel(logging.INFO)
