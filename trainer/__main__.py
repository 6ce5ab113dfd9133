"""`python -m trainer`, which is also how torchrun starts it."""

from trainer.cli import app

app(prog_name="trainer")
