"""Changes that researchers make to a copy of a script. Each must do what it says, on any number of ranks."""

import re
import signal

import pytest
import torch

import common
import train_star as star
from tests.support import ROOT, assert_same_run, checkpoint, log, metrics

SCHEDULER = r"    scheduler = build_scheduler\(.*\n"
SAVE = r"        if checkpoints.due\(\):\n"
MAIN = r"\ndef main\("
# For each script: its model, and a tensor of its batch.
PARTS = {
    "star": ("StackedHourglass", "batch.points"),
    "video_clip": ("VideoClip", "batch.clips"),
    "groupvit": ("GroupViT", "batch[0].pixels"),
    "visdial": ("VisDial", "batch.regions"),
}


@pytest.fixture
def fork(task, tmp_path):
    """Copies the script with changes, each a pattern and its replacement. Returns what starts the copy."""

    def change(*changes):
        source = (ROOT / f"train_{task.name}.py").read_text()
        for pattern, replacement in changes:
            source, count = re.subn(pattern, replacement, source)
            assert count == 1, pattern
        (tmp_path / f"train_{task.name}.py").write_text(source)
        return lambda name, *opts, **options: task.start(tmp_path / name, *opts, source=tmp_path, **options)

    return change


def in_model(task, line):
    """The change that adds this line to the model's constructor."""
    return rf"(?s)(\nclass {PARTS[task.name][0]}\(.*?super\(\).__init__\(\)\n)", rf"\1        {line}\n"


def added_loss(expression):
    """The change that adds this to the loss, and logs it. It may name `model` and `batch`."""
    code = f"""
published_losses = compute_losses

def compute_losses(outputs, batch, model, *others):
    losses = published_losses(outputs, batch, model, *others)
    added = {expression}
    return losses | {{"loss": losses["loss"] + added, "added": added}}
"""
    return MAIN, code + r"\g<0>"


def logged(folder, key):
    return [row[key] for row in log(folder) if "loss" in row]


@pytest.mark.usually("video_clip")
def test_a_parameter_group_keeps_its_rate(task, fork, tmp_path):
    group = (
        '    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(0)], "lr": cfg.lr / 8})\n'
    )
    report = (
        '        print("share", optimizer.param_groups[-1]["lr"] / (optimizer.param_groups[0]["lr"] or math.nan))\n'
    )
    start = fork((SCHEDULER, group + r"\g<0>"), (SAVE, report + r"\g<0>"), ("\nimport argparse", r"\g<0>, math"))
    printed = "".join(start("run", "epochs=100", f"max_steps={steps}").end().out for steps in (2, 3))
    assert list(map(float, re.findall(r"share (\S+)", printed))) == pytest.approx(3 * [1 / 8], rel=0.001)


@pytest.mark.thorough
def test_a_torch_scheduler_sets_the_rate_also_after_resuming(task, fork, tmp_path):
    start = fork((SCHEDULER, "    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)\n"))
    start("whole", "max_steps=4").end()
    rates = logged(tmp_path / "whole", "lr")
    assert [rate / rates[0] for rate in rates] == [1, 1, 0.5, 0.5]
    start("parts", "max_steps=1").end()
    start("parts", "max_steps=4").end()
    assert logged(tmp_path / "parts", "lr") == rates
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.usually("visdial")
def test_a_break_in_the_loop_saves_and_the_run_continues_exactly(task, fork, tmp_path):
    job = fork((SAVE, r"        if progress.step == 3:\n            break\n\g<0>"))("run", "log_every=100").end()
    assert "paused at step 3" in job.out
    assert checkpoint(tmp_path / "run")["step"] == log(tmp_path / "run")[-1]["step"] == 3
    task.start(tmp_path / "run").end()
    assert_same_run(tmp_path / "run", task.unbroken(ranks=1))


@pytest.mark.usually("video_clip")
def test_a_new_module_starts_fresh_beside_the_weights_and_a_loss_sees_it_and_the_batch(task, fork, tmp_path):
    loss = added_loss(f"model.probe({PARTS[task.name][1]}.float().mean()[None] / 256).square().sum()")
    start = fork(in_model(task, "self.probe = nn.Linear(1, 1)"), loss)
    trained = task.unbroken(ranks=1)
    flags = "--weights", trained / "last.pt"
    assert re.search(r"2 missing \(first: probe.weight\).* fresh=", start("refused", flags=flags).refusal())
    start("run", "fresh=[probe.*]", "max_steps=0", flags=flags).end()
    state = checkpoint(tmp_path / "run")["model"]
    first_bias = state.pop("probe.bias")
    del state["probe.weight"]
    torch.testing.assert_close(state, checkpoint(trained)["model"], rtol=0, atol=0)
    start("run", "fresh=[probe.*]", "max_steps=3", flags=flags).end()
    assert min(logged(tmp_path / "run", "added")) > 0
    assert checkpoint(tmp_path / "run")["model"]["probe.bias"] != first_bias


@pytest.mark.usually("groupvit")
def test_a_new_parameter_of_the_model_stays_equal_on_all_ranks(task, fork, tmp_path):
    """Its gradient is another on each rank, as is its start."""
    parameter = in_model(task, "self.shift = nn.Parameter(torch.full([1], 1.0 + common.get_rank()))")
    loss = added_loss("(model.shift - 9 * common.get_rank()).square().sum()")
    report = r'        print(f"shift {progress.step} {model.shift.item()!r};", flush=True)\n\g<0>'
    start = fork(parameter, loss, (SAVE, report))
    fresh = ["fresh=[shift]"] if task.name == "video_clip" else []  # it starts from a backbone
    seen = re.findall(r"shift 3 (\S+?);", start("run", *fresh, "max_steps=3", ranks=2).end().out)
    assert len(seen) == 2 and seen[0] == seen[1] and float(seen[0]) > 1  # rank 0 alone would lower it


@pytest.mark.usually("video_clip")
def test_a_new_buffer_that_is_not_saved_holds_its_value(task, fork, tmp_path):
    buffer = in_model(task, 'self.register_buffer("table", torch.arange(100.0), persistent=False)')
    fork(buffer, added_loss("model.table.sum()"))("run", "max_steps=1").end()
    terms = 7 if task.name == "visdial" else 1  # its losses are sums, which the log divides
    assert logged(tmp_path / "run", "added") == pytest.approx([4950 / terms])


@pytest.mark.usually("star")
def test_a_child_process_of_the_fork_outlives_the_run(task, fork, tmp_path):
    child = """
        import multiprocessing, time
        def upload():
            while not (run.folder.path / "last.pt").exists():
                time.sleep(0.01)
            time.sleep(1.5)
            (run.folder.path / "uploaded").touch()
        multiprocessing.get_context("fork").Process(target=upload).start()
"""
    fork((r"with common.Run\(Config, args\) as run:\n", r"\g<0>" + child))("run", "max_steps=1", "workers=1").end()
    assert (tmp_path / "run/uploaded").exists()


@pytest.mark.usually("star")
def test_a_script_with_other_flags_still_loads_its_checkpoints(task, fork, tmp_path):
    """Loading parses no command line, and leaves signals alone."""
    flag = r'    parser.add_argument("--needed", required=True)\n\g<0>'
    trained = task.unbroken(ranks=1) / "last.pt"
    sabotage = (
        f"print(script.load({str(trained)!r}).training, signal.getsignal({int(signal.SIGTERM)}) == signal.SIG_DFL)"
    )
    start = fork((r"    args = parser.parse_args", flag))
    job = start("scores", flags=["--needed=1", "--eval", "--weights", trained], sabotage=sabotage).end()
    assert "False True" in job.out and metrics(tmp_path / "scores")


def test_exporting_a_model_that_uses_a_constant_spoils_no_later_call():
    class Scaled(star.Residual):
        def forward(self, x):
            return super().forward(x) * common.constant((1, 2), x.device)[:, None, None]

    model = Scaled(2, 2).eval()
    x = torch.randn(1, 2, 4, 4)
    exported = torch.export.export(model, (x,), strict=False).module()
    assert type(model(x)) is torch.Tensor
    torch.testing.assert_close(model(x), exported(x))
