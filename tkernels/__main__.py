from tkernels.cli import app

app(prog_name="tkernels")
