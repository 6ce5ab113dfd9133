"""`python -m sensord`."""

from sensord.cli import app

app(prog_name="sensord")
