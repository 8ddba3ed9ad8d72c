import cProfile
import pstats

import pytest
import torch

import tkernels as tk
from tkernels.launcher.choose import table_key
from tkernels.launcher.execute import recording as launches_made
from tkernels.launcher.plan import H100
from tkernels.tuning import recipes, recording, tasks


def empty(*shape, dtype=torch.bfloat16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def gemma_with_lora():
    tokens = empty(4, 1024, dtype=torch.long)
    return tk.linear_cross_entropy(empty(4, 1024, 3584, trained=True), empty(256000, 3584), tokens, softcap=30.0)


def detector():
    truth = tk.GroundTruth(empty(14, 4, dtype=torch.float32), empty(14, dtype=torch.long), empty(3, dtype=torch.long))
    predictions = empty(2, 8732, 91, trained=True), empty(2, 8732, 4, trained=True)
    return sum(tk.nn.SSDLoss()(*predictions, truth, empty(8732, 4, dtype=torch.float32)))


def policy():
    hidden, tokens = empty(2, 99, 1024, trained=True), empty(2, 99, dtype=torch.long)
    found = tk.linear_token_stats(hidden, empty(151936, 1024, trained=True), tokens, stats=["entropy"])
    return (found.log_prob + found.entropy).sum()


def student():
    teacher = tk.LinearTeacher(empty(2, 99, 2048), empty(151936, 2048))
    return tk.linear_distill_loss(empty(2, 99, 1024, trained=True), empty(151936, 1024), teacher, divergence="jsd")


def log_probs():
    return tk.token_stats(empty(4, 99, 32000, trained=True), empty(4, 99, dtype=torch.long)).log_prob.sum()


STEPS = {
    "policy": policy,
    "student": student,
    "log-probabilities": log_probs,
    "logits of a teacher": lambda: tk.distill_loss(empty(4, 99, 32000, trained=True), empty(4, 99, 32000)),
    "anchors": lambda: tk.sigmoid_focal_loss(empty(2, 9000, 80, trained=True), empty(2, 9000, dtype=torch.long)),
    "boxes": lambda: tk.nn.BoxIoULoss(kind="ciou")(empty(2, 9000, 4, trained=True), empty(2, 9000, 4)),
    "rivals": lambda: tk.multi_margin_loss(empty(900, 50, trained=True), empty(900, dtype=torch.long), rule="max"),
    "gemma": gemma_with_lora,
    "sequences": lambda: tk.cross_entropy(empty(4, 99, 32000, trained=True), empty(4, 99, dtype=torch.long), dim=-1),
    "images": lambda: tk.nn.NLLLoss()(empty(4, 21, 64, 64, trained=True), empty(4, 64, 64, dtype=torch.long)),
    "module": lambda: tk.nn.HingeLoss(squared=True)(empty(9000, 3, trained=True), empty(9000, 3)),
    "axes": lambda: tk.mean(empty(50, 3000, 7, trained=True), dim=(0, 2)).sum(),
    "a number": lambda: tk.gammaincc(2.0, empty(5000, trained=True)).sum(),
    "detector": detector,
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow
def test_the_recipe_reaches_every_key_of_the_step(interpreted, tmp_path, name, recwarn):
    with launches_made() as launches:
        STEPS[name]().backward()
    with recording(tmp_path / "mine.toml"):
        STEPS[name]().backward()
    reached = {task.key for task in tasks.discover(recipes.load(tmp_path / "mine.toml"), H100)}
    assert {table_key(launch.kernel, launch.plan.problem) for launch in launches} <= reached
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.slow
def test_it_keeps_the_options(interpreted, tmp_path):
    with recording(tmp_path / "mine.toml"):
        gemma_with_lora()
    (job,) = recipes.load(tmp_path / "mine.toml")
    assert job[2:6] == (torch.bfloat16, (4096, 3584, 256000), (("softcap", 30.0),), ("linear_weight",))


def record_a_hinge(path, length):
    with recording(path):
        tk.hinge_loss(empty(length), empty(length))


def test_it_adds_to_a_recipe_and_keeps_each_edit(tmp_path):
    path = tmp_path / "mine.toml"
    record_a_hinge(path, 8)
    edited = path.read_bytes() + b"\r\n[[sweep]]\r\nops = 'mean'\r\nshapes = [[7]]  # by hand"
    path.write_bytes(edited)
    for length in (8, 9000, 9000):
        record_a_hinge(path, length)
    assert path.read_bytes().startswith(edited)
    assert [(job.op, *job.shape) for job in recipes.load(path)] == [
        ("hinge_loss", 8),
        ("mean", 7),
        ("hinge_loss", 9000),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project]", "unknown key 'project'"),
        ("ops = 'mean'", "would change"),
        ("[sweep]\nops = 'mean'", "would change"),
    ],
)
def test_a_file_that_it_cannot_add_to_is_left_alone(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        record_a_hinge(tmp_path / "mine.toml", 8)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_block_without_an_op_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="called no op"), recording(tmp_path / "none.toml"):
        torch.ones(3).mean()
    assert not (tmp_path / "none.toml").exists()


def test_a_profiler_runs_on_through_the_block(tmp_path):
    with cProfile.Profile() as profile, recording(tmp_path / "mine.toml"):
        tk.gammainc(empty(8), empty(8))
    assert {"gammainc", "_cover"} <= set(pstats.Stats(profile).get_stats_profile().func_profiles)
    assert [job.op for job in recipes.load(tmp_path / "mine.toml")] == ["gammainc"]


def test_a_key_that_no_case_reaches_is_named(interpreted, tmp_path):
    truth = tk.GroundTruth(empty(900, 4), empty(900, dtype=torch.long), empty(2, dtype=torch.long))
    with pytest.warns(UserWarning, match="no recipe reaches .*match_anchors"), recording(tmp_path / "mine.toml"):
        tk.match_boxes(truth, empty(500, 4))
