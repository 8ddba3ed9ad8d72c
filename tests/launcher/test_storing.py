import json
import multiprocessing
import warnings

import pytest

from tkernels.launcher import tables


def entry(size, **more):
    key = tables.Key("hinge", "0", "3.6", "float32", "", (size,))
    return {**key._asdict(), "config": {"BLOCK": 1024}, **more}


def sizes(path):
    return sorted(stored["bucket"][0] for stored in json.loads(path.read_text())["entries"])


def store_ten(path, rank, barrier):
    barrier.wait()
    for index in range(10):
        tables.store(path, [entry(10 * rank + index)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_ranks_that_store_at_once_lose_nothing(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8)
    ranks = [context.Process(target=store_ten, args=(tmp_path / "gpu.json", rank, barrier)) for rank in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert sizes(tmp_path / "gpu.json") == list(range(80))


def test_storing_replaces_its_own_key_and_keeps_the_rest_whole(tmp_path):
    path = tmp_path / "new folder" / "gpu.json"
    assert tables.store(path, [entry(1, note="kept"), entry(2)])
    assert tables.store(path, [entry(2, gain=1.5)])
    assert [(e.get("note"), e.get("gain")) for e in json.loads(path.read_text())["entries"]] == [
        ("kept", None),
        (None, 1.5),
    ]


def test_a_write_that_fails_midway_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(path, text, encoding):
        path.write_bytes(text[:10].encode())
        raise OSError("No space left on device")

    path = tmp_path / "gpu.json"
    tables.store(path, [entry(1)])
    monkeypatch.setattr(type(path), "write_text", disk_full)
    with pytest.warns(UserWarning, match="cannot write .*gpu.json.*No space"):
        assert not tables.store(path, [entry(2)])
    assert (sizes(path), sorted(file.name for file in tmp_path.glob("*gpu.json*"))) == ([1], ["gpu.json"])


@pytest.mark.parametrize("fault", ["newer", "damaged", "unwritable"])
def test_an_unusable_cache_warns_once_and_the_process_keeps_its_winners(tmp_path, fault):
    content = '{"version": 2, "entries": []}' if fault == "newer" else "[1, 2"
    (tmp_path / "gpu.json").write_text(content)
    # Permissions do not bind root, but no one can make a folder inside a file.
    path = tmp_path / "gpu.json" / "gpu.json" if fault == "unwritable" else tmp_path / "gpu.json"
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any([tables.store(path, [entry(1)]), tables.store(path, [entry(2)])])
    assert [str(path) in str(warning.message) for warning in caught] == [True]
    assert ((tmp_path / "gpu.json").read_text(), len(tables.refresh(path))) == (content, 2)
