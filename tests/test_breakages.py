from scripts.break_kernels import ROOT, breakages


def test_each_listed_breakage_still_finds_its_text():
    sources = {file: (ROOT / "tkernels" / file).read_text(encoding="utf-8") for file, *_ in breakages()}
    assert [(file, old) for file, _, old, _ in breakages() if old not in sources[file]] == []
