from typer.testing import CliRunner

from tkernels.cli import app


def tkernels(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
