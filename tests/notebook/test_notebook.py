"""Cells that are run again, interrupted and displayed, in one real kernel."""

import json
import re
from pathlib import Path

import kernel
import pytest
import tiny
from kernel import Edited

from ding_llm.runs import Run

pytestmark = pytest.mark.browser
ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOOLS = f"""
import hashlib, signal, sys, time
import tiny, torch
from ding_llm import middleware as mw
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.storage.run_folder import RunFolder

def pause(times=1):
    # Until the test has interrupted the kernel so often.
    # The kernel flushes by itself: an interrupt inside its flush() can leave a lock held, and all output stuck.
    sys.stdout.flush_interval = 0.005
    handler, seen = signal.getsignal(signal.SIGINT), []
    signal.signal(signal.SIGINT, lambda *args: (seen.append(1), handler(*args)))
    try:
        for count in range(times):
            print({kernel.ASK!r})
            while len(seen) == count:
                time.sleep(0.002)
    finally:
        signal.signal(signal.SIGINT, handler)

def once(owner, name, action=pause, skip=0):
    # Act after the next call of a method, or after a later one.
    original, calls = getattr(owner, name), iter(range(skip, -1, -1))
    def wrapped(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == 0:
            setattr(owner, name, original)
            action()
        return result
    setattr(owner, name, wrapped)

def mid_backward(action=pause):
    hook = policy.model.model.layers[1].mlp.up_proj.weight.register_hook(lambda _: (hook.remove(), action()) and None)

def weights():
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in policy.model.parameters())).hexdigest()

class Own:
    seen = 0
    def __call__(self, ctx):
        self.seen += 1
        ctx.info_for_logging |= {{"own": self.seen, "chance": torch.rand(()).item()}}
    def score(self, completions):
        return [sum(map(ord, text)) % 7 for text in completions]
    def state_dict(self):
        return {{"seen": self.seen}}
    def load_state_dict(self, state):
        self.seen = state["seen"]
"""
POLICY = "policy, own = LLMPolicy(cfg), Own()\nbuffer = mw.experience_buffer(cfg)\npolicy.model\ntorch.manual_seed(0)"
USES = """
task.use(mw.problem_fetcher(cfg, tiny.rows(20)))
task.use(own)
task.use(mw.rollout_collector(cfg, policy))
task.use(mw.reward_mapper(cfg, lambda completions: own.score(completions)))
task.use(mw.advantage_estimator(cfg))
task.use(mw.data_pusher(cfg, buffer))
task.use(mw.offpolicy_data_fetcher(cfg, buffer))
task.use(mw.trainer(cfg, policy))
task.use(mw.jsonl_logger())
task.use(mw.progress_bar())
"""
START = "task.start(ctx=OnlineRLContext())"
CHAIN = START + USES
SAVERS = """
task.use(mw.CkptSaver(policy, cfg.out))
task.use(mw.final_ctx_saver(cfg.out))
task.use(mw.online_logger())
"""
RESTART = "task.stop()\nfrom ding_llm.notebook import kernel_host\nkernel_host.session = None"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with kernel.started(tmp_path_factory.mktemp("kernel")) as started:
        assert not started.run("from ding_llm.framework import task\nimport ding_llm.middleware, tiny").text
        yield started


@pytest.fixture
def bare(shared, tmp_path):
    shared.run(f"import os\nfrom ding_llm.framework import task\nos.chdir({str(tmp_path)!r})", RESTART)
    shared.run("get_ipython().user_ns.pop('policy', None)")
    return shared


@pytest.fixture
def book(bare):
    bare.run(TOOLS)
    return bare


@pytest.fixture
def init(model_dir):
    return lambda *keys: f"cfg = mw.ding_init(tiny.config({model_dir()!r}, 'train.lr=1e-2', *{keys!r}))"


def logs(folder):
    metrics = tiny.read_jsonl(f"{folder}/metrics.jsonl")
    rollouts = tiny.read_jsonl(f"{folder}/rollouts.jsonl")
    for each in rollouts:
        each["info"].pop("msg_id", None)
    return [{key: value for key, value in each.items() if "time" not in key} for each in metrics], rollouts


def steps(folder="run"):
    return [each["step"] for each in Run(folder).metrics]


def assert_as_unbroken(book, init, *keys):
    broken, count = book.value("weights()"), len(steps())
    book.run(init(*keys, "out=unbroken"), POLICY, CHAIN, f"task.run({count})")
    assert logs("run") == logs("unbroken")
    assert all(each["grad_norm"] > 0 for each in logs("run")[0] if each["grad_norm"] is not None)
    assert broken == book.value("weights()")


# What is set up, and whether the step that it stops is undone.
STOPS = [
    ("once(policy.model.model.layers[1], 'forward', skip=2)", True),
    ("once(policy.engine, 'submit', skip=1)", True),
    ("once(own, 'score')", True),
    ("once(Own, '__call__')", True),
    ("once(buffer, 'push_all')", True),
    ("once(buffer, 'push_all', lambda: pause(2))", True),
    ("mid_backward()", True),
    ("once(policy.models.optimizer, '_norm')", False),
    ("once(policy.models.optimizer._optimizers[0], 'step', lambda: pause(3))", False),
    ("once(RunFolder, 'append')", False),
    ("once(RunFolder, 'append', lambda: pause(2))", False),
]
RUNS = {
    "plain": (),
    "ppo": (
        "algorithm.name=ppo",
        "algorithm.kl_penalty_coef=0.1",
        "algorithm.kl_penalty_target=1",
        "train.minibatches=2",
    ),
    "replay": ("buffer.replay.enable=true", "buffer.replay.reuse_cooldown_time=0", "train.groups_per_batch=2"),
    "episodes": ("env=playing:Countdown", "env_args={turns: 2}", "rollout.repeatable=true"),
    "sql": ("buffer.storage_type=sql",),
}


@pytest.mark.parametrize("kind", tiny.extended_but(RUNS, ["plain", "ppo", "episodes"]))  # test_undo.py has each store.
def test_an_interrupted_run_ends_as_an_unbroken_one(book, init, kind):
    book.run(init(*RUNS[kind]), POLICY, CHAIN, "task.run(1)")
    for number, (setup, undone) in enumerate({"plain": STOPS, "episodes": STOPS[:3]}.get(kind, STOPS[5:8])):
        made, before = len(steps()), book.value("weights()")
        output = book.run(f"{setup}\ntask.run(1000)", error="KeyboardInterrupt")
        assert steps() == list(range(1, made + 1 + (not undone))), setup
        assert (f"Step {made + 1} is undone" in output.text) == (book.value("weights()") == before) == undone
        book.run(*[CHAIN] * (number % 2 == 0), "task.run(1)")
    assert_as_unbroken(book, init, *RUNS[kind])


def test_offline_training_in_async_mode_is_interrupted_whole(book, init):
    rows = "mw.offline_dataset(cfg, [{'prompt': 'a', 'completion': str(each)} for each in range(9)])"
    chain = (
        "from ding_llm.framework import OfflineRLContext\ntask.start(async_mode=True, ctx=OfflineRLContext())\n"
        f"task.use(mw.offline_data_fetcher(cfg, {rows})).use(mw.trainer(cfg, policy)).use(mw.jsonl_logger())"
    )
    book.run(init("algorithm.name=sft", "train.rows_per_batch=3"), POLICY, chain)
    book.run("mid_backward(lambda: 1 / 0)\ntask.run(9)", error="ZeroDivisionError")
    book.run("mid_backward(lambda: os.kill(os.getpid(), signal.SIGINT))\ntask.run(1000)", error="KeyboardInterrupt")
    book.run(chain, "task.run(1)")
    assert [(each["step"], each["epoch"] * 3) for each in Run("run").metrics] == [(1, 1), (2, 2)]


def test_a_step_that_raises_is_made_again(book, init):
    book.run(init(), POLICY, CHAIN)
    for setup in ("own.score = lambda completions: 1 / 0", "mid_backward(lambda: 1 / 0)"):
        book.run(f"{setup}\ntask.run(3)", error="ZeroDivisionError")
        assert book.value("len(task.ctx.rollouts)") == 8
        book.run("vars(own).pop('score', None)\ntask.run(1)")
    assert steps() == [1, 2]
    assert_as_unbroken(book, init)


def test_a_step_is_not_undone_once_an_optimizer_has_stepped(book, init):
    other = "def other(ctx):\n    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()\n    1 / 0"
    book.run(init(), POLICY, other, START, "task.use(other)")
    assert "Step 1 stopped after its training, so it counts" in book.run("task.run(1)", error="ZeroDivisionError").text


def test_an_evaluation_is_logged_once_if_its_step_is_undone(book, init):
    evaluator = "\ntask.use(mw.interaction_evaluator(cfg, policy, tiny.rows(2), reward=tiny.share_of_a))"
    book.run(init("eval.every=1"), POLICY, START + evaluator + USES)
    book.run("once(own, 'score')\ntask.run(2)", error="KeyboardInterrupt")
    book.run(START + evaluator + USES, "task.run(2)")
    assert [each["train_iter"] for each in Run("run").evals] == [0, 1, 2]
    book.run(START + evaluator + "\ntask.use(mw.jsonl_logger())\ntask.run(1)", CHAIN, "task.run(1)")
    assert [each.get("epoch") for each in Run("run").metrics] == [0.1, 0.2, None, 0.3]


def test_any_cell_but_the_policy_can_be_run_again(book, init):
    keys = ("train.groups_per_batch=3",)  # So that groups wait from one step to the next.
    within = "with task.start(ctx=OnlineRLContext()):" + (USES + SAVERS + "task.run(1)").replace("\n", "\n    ")
    book.run(init(*keys), init(*keys), POLICY, CHAIN + SAVERS, CHAIN + SAVERS, "task.run(1)")
    for cells in (
        [init(*keys), "task.run(1)"],
        ["mw.ding_init(cfg)", CHAIN + SAVERS, "task.run(1)"],
        ["buffer = mw.experience_buffer(cfg)", CHAIN, "task.run(1)"],
        [START, USES, USES, "task.run(1)"],
        [within],
        [within],
    ):
        for cell in cells:
            assert not re.search("Loaded|has another run|earlier|more than one", book.run(cell).text)
    assert steps() == list(range(1, 8))
    assert json.loads(Path("run/result.json").read_text())["total_step"] == 6
    assert_as_unbroken(book, init, *keys)


SEEN = """
from ding_llm.framework import Middleware
seen = []
class note(Middleware):
    def __init__(self, text): self.text = text
    def __call__(self, ctx): seen.append(self.text)
    def on_finish(self, ctx): seen.append(self.text.upper())
    def close(self): seen.append(f"-{self.text}")
def made(text): return lambda ctx: seen.append(text)
def ran():
    seen.clear(), task.run(1)
    return "".join(seen)
"""


def test_different_cells_all_add_to_the_chain(book):
    book.run(SEEN, START, "task.use(note('a'))")
    assert "more than one note. To swap one instead, use task.replace" in book.run("task.use(note('b'))").text
    book.run("task.use(made('c'))", "task.use(made('d'))", *[Edited(name, "task.use(made('e'))") for name in "12"])
    assert book.value("ran()") == "abcdeeAB"
    assert book.run("task").shown == [{"text/plain": "Task: note → note" + " → <lambda>" * 4}]


def test_a_cell_that_is_run_again_replaces_what_it_added(book):
    book.run(SEEN, "own = note('o')", START, Edited("1", "task.use(note('a')).use(own).use(note('b'))"))
    book.run(*["task.use(note('z'))"] * 2)
    assert book.value("ran()") == "-zaobzAOBZ"
    output = book.run(Edited("1", "task.use(made('c')).use(note('d')).use(own)"))
    assert "replaces what it added before: note, note, note" in output.text
    assert book.value("ran()") in ("-a-bcdozDOZ", "-b-acdozDOZ")
    wrapper = "def twice(fn): return lambda ctx: (fn(ctx), fn(ctx))\ntask.use_wrapper(twice)"
    book.run(wrapper, wrapper, "task.replace(note('e'), old=own)")
    assert book.value("ran()") == "-occddeezzDEZ"


def test_a_saver_takes_a_checkpoint_on_the_first_interrupt(book, init):
    book.run(init(), POLICY, CHAIN + SAVERS)
    assert "Saved step 2" in book.run("once(own, 'score', skip=1)\ntask.run(4)", error="KeyboardInterrupt").text
    output = book.run("once(own, 'score', lambda: pause(2))\ntask.run(4)", error="KeyboardInterrupt")
    assert "Step 3 is undone" in output.text
    book.run(RESTART, init("resume=true"), POLICY, CHAIN + SAVERS, "task.run(4)")
    assert steps() == [1, 2, 3, 4]
    assert_as_unbroken(book, init)


def test_undoing_loads_only_state_that_changed_and_keeps_the_error(book):
    book.run("""
loads = []
class Still(Own):
    def __call__(self, ctx): pass
    def load_state_dict(self, state): loads.append(state)
class Unsavable(Still):
    def state_dict(self): raise NotImplementedError
class Unloadable(Own):
    def load_state_dict(self, state): raise KeyError("seen")
own = Own()
task.start(ctx=OnlineRLContext()).use(Still()).use(Unsavable()).use(Unloadable()).use(own)
task.use(lambda ctx: 1 / (ctx.total_step - 1))
""")
    output = book.run("task.run(2)", error="ZeroDivisionError")
    assert "not undone for Unsavable" in output.text
    assert "not undone for Unloadable" in output.text
    assert book.value("(loads, own.seen)") == ([], 1)


def test_a_context_of_the_users_is_undone_carried_and_edited(book, init):
    book.run(init(), """
from dataclasses import dataclass
@dataclass
class Mine(OnlineRLContext):
    beta: float = 8
    first: bool = False
    def renew(self):
        self.keep("beta")
        new = super().renew()
        new.beta, new.total_step = self.beta / 2, self.total_step + 1
        return new
seen, faults = [], [1, 1, 0, 1]
def look(ctx):
    if faults and faults.pop(0):
        raise KeyError
    seen.append((ctx.total_step, ctx.beta, ctx.first))
""")  # fmt: skip
    chain = "task.start(ctx=Mine(beta=%d, first=True)).use(look).use(mw.jsonl_logger())"
    book.run(chain % 8)
    book.run(*["task.run(2)"] * 3, error="KeyError")
    book.run("task.run(1)", chain % 8, "task.run(1)", chain % 64, "task.run(1)")
    assert book.value("seen") == [(0, 8, True), (1, 4, False), (2, 2, True), (3, 64, True)]


def test_a_later_stage_starts_at_step_one_as_in_a_script(book, init):
    stage = CHAIN.replace("task.use(mw.jsonl_logger())", "task.use(mw.CkptSaver(policy, %r))") + "task.run(1)\n"
    book.run(init(), POLICY, CHAIN, "task.run(2)", stage % "second")
    assert book.value("(task.ctx.total_step, task.ctx.train_iter, policy.version, cfg.out)") == (0, 1, 3, "run")
    book.run(stage % "second")
    assert book.value("task.ctx.train_iter") == 2
    book.run(stage % "third" + stage % "fourth")
    assert book.value("task.ctx.train_iter") == 1
    assert "goes to run-2" in book.run(CHAIN + "task.run(1)").text
    assert (steps("run"), steps("run-2")) == ([1, 2], [1])


def test_a_sweep_in_one_cell_has_a_run_for_each_seed(book, model_dir):
    body = f"cfg = mw.ding_init({{'model.path': {model_dir()!r}, 'rollout.max_new_tokens': 2, 'seed': seed}} | out)\n"
    body += f"cfg.rollout.prompts_per_step = 1\n{POLICY}\n{CHAIN}task.run(1)\nkept.append(cfg)"
    sweep = "kept = []\nfor seed in (1, 2):\n    " + body.replace("\n", "\n    ")
    for out in ({}, {"out": "run"}):
        book.run(f"out = {out}", sweep)
        found = book.value("[(each.seed, each.out) for each in kept]")
        assert [(seed, Run(folder).config["seed"], steps(folder)) for seed, folder in found] == [
            (1, 1, [1]),
            (2, 2, [1]),
        ]


def test_a_new_policy_is_a_new_run_whoever_trains_it(book, init):
    chain = CHAIN.replace("mw.trainer(cfg, policy)", "lambda ctx: policy.forward(ctx.train_data)") + "task.run(1)"
    book.run(init(), POLICY, chain, POLICY, chain)
    assert steps("run") == steps("run-2") == [1]


def test_a_finished_run_leaves_its_policy_free_and_can_be_resumed(book, model_dir):
    tiny.write_jsonl("problems.jsonl", tiny.rows())
    keys = "'data.path=problems.jsonl', 'reward=tiny:share_of_a'"
    train = f"recipes.train(tiny.config({model_dir()!r}, {keys}, %s));"
    book.run("import gc\nfrom ding_llm import recipes", train % "'train.steps=1'", "gc.collect()")
    assert book.value("LLMPolicy.newest()") is None
    book.run(train % "'train.steps=2', 'resume=true'", train % "'train.steps=1'")
    assert (steps("run"), steps("run-2")) == ([1, 2], [1])


def test_reward_loss_and_rate_are_swapped_in_place(book, init):
    book.run(init(), POLICY, CHAIN, "task.run(1)")
    loss = "policy.loss = lambda logprob, action_mask: (-(logprob * action_mask).mean(), {'mine': 1})"
    book.run(loss, *["task.replace(mw.reward_mapper(cfg, lambda completions: [9] * len(completions)))"] * 2)
    assert "train.lr from 0.01 to 0.5" in book.run(init("train.lr=0.5").replace("cfg = ", "")).text
    book.run("task.run(1)")
    book.run(init().replace("mw.ding_init", ""), "mw.ding_init(cfg)\ncfg.train.lr = 0.25", "task.run(1)")
    _, second, third = Run("run").metrics
    assert (second["reward"], second["mine"], second["lr"], third["lr"]) == (9, 1, 0.5, 0.25)


def test_a_new_policy_or_kernel_gets_a_folder_of_its_own(book, init):
    book.run(init(), POLICY, CHAIN + SAVERS, "task.run(2)")
    assert "trains an earlier LLMPolicy" in book.run("other = LLMPolicy(cfg)\ntask.run(1)").text
    first = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    assert "goes to run-2" in book.run(POLICY, CHAIN + SAVERS, "task.run(2)").text
    book.run(init(), CHAIN + SAVERS, "task.run(1)")
    assert book.value("cfg.out") == "run-2"
    assert logs("run-2") == logs("run")
    assert Path("run-2/model/model.safetensors").read_bytes() == first[Path("run/model/model.safetensors")]

    assert "goes to run-3" in book.run(RESTART, init()).text
    book.run(POLICY, CHAIN, "task.run(1)")
    assert "lora.rank begins a new run" in book.run(init("lora.rank=2")).text
    assert "Build it again" in book.run("task.run(1)", error="InputError").text
    assert "its own, earlier lora.rank" in book.run(CHAIN, "task.run(1)").text
    assert steps("run-3") == steps("run-4") == [1]
    assert first == {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}


def test_a_removed_folder_is_begun_again(book, init):
    book.run(init(), POLICY, CHAIN, "task.run(2)", "import shutil\nshutil.rmtree('run')")
    book.run(init(), POLICY, CHAIN, "task.run(1)")
    assert steps() == [1]
    assert Run("run").config["out"] == "run"


def test_a_new_kernel_resumes_and_then_goes_on_from_memory(book, init):
    cell = CHAIN + SAVERS + "task.run(1)"
    book.run(init("resume=true"), POLICY, cell, cell, RESTART, init("resume=true"), POLICY)
    assert "so it is skipped" in book.run(cell).text
    assert "no steps left" in book.run(cell).text
    assert "Resuming" not in book.run(cell).text
    assert steps() == [1, 2, 3]
    assert_as_unbroken(book, init)


def test_a_step_driven_by_hand_cannot_be_logged_twice(book, init):
    by_hand = START + "\ntask.forward(mw.jsonl_logger())\ntask.backward()"
    book.run(init(), by_hand)
    assert "has step 1 already" in book.run(by_hand, error="InputError").text
    assert steps() == [1]


def test_curves_are_one_output_that_covers_the_run(book, init):
    book.run(init(), POLICY, CHAIN, "task.run(2)", CHAIN.replace("bar()", "bar(curves=['own'])"))
    output = book.run("once(own, 'score', skip=2)\ntask.run(3)", error="KeyboardInterrupt")
    assert len(output.shown) == 1
    assert output.updates
    assert output.shown[0]["text/plain"].startswith("Step 4/5: ")
    assert (output.html.count("<svg"), output.html.count("<circle")) == (1, 4)


def test_the_loop_shows_itself(book, init):
    book.run(init(), POLICY, CHAIN, "task.run(1)", "task.ctx.rollouts[0].completion = '<b>$x$'")
    groups = "from ding_llm.data import group_experiences\ngroup_experiences(task.ctx.rollouts)"
    for cell, replies in {"task.ctx": 8, "task.ctx.rollouts[:3]": 3, "task.ctx.rollouts[0]": 1, groups: 8}.items():
        output = book.run(cell)
        assert output.html.count('class="d-row"') == replies
        assert "<code>&lt;b&gt;$x$</code>" in output.html
        assert "&lt;assistant&gt;</span>" in output.html
        assert len(output.shown[0]["text/plain"]) < 1200
    for cell in ("[1, 2]", "[]", "[[]]", "loop = []\nloop.append(loop)\nloop", "[task.ctx.rollouts[0], 1]"):
        output = book.run(cell)
        assert (list(output.shown[0]), output.text) == (["text/plain"], "")


def run_page(book, cells, model):
    cells = [each.replace(MODEL, model) for each in cells]
    return [book.run(re.sub(r"task\.run\(\d+\)", "task.run(2)", each)) for each in cells]


@pytest.mark.parametrize(("name", "count"), [("first_run", 2), ("swap_loss_and_reward", 6)])
def test_the_tutorials_run(bare, text_model, name, count):
    cells = json.loads((ROOT / "demos" / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    assert not any(each.get("outputs") or each.get("execution_count") for each in cells)
    sources = ["".join(each["source"]) for each in cells if each["cell_type"] == "code"]
    # A random model never ends a reply, and those that are cut would not reach the reward.
    outputs = run_page(
        bare, [each.replace('"zero"', '"score"').replace(": 8,", ": 2,") for each in sources], text_model()
    )
    assert steps(bare.value("cfg.out")) == list(range(1, count + 1))
    assert sum(each.text.count("Loaded") for each in outputs) == 1
    assert all(
        each.html for source, each in zip(sources, outputs, strict=True) if re.search(r"task\.(run|ctx)", source)
    )
    if name == "first_run":
        assert Path("runs/first-run/model/model.safetensors").exists()
    else:
        assert ["mean_weight" in each for each in Run("runs/swap").metrics] == [False] * 4 + [True] * 2
        assert any(each.shown[0]["text/plain"] == "'no faults'" for each in outputs if each.shown)


def test_the_manual_runs(bare, model_dir):
    tiny.write_jsonl("problems.jsonl", tiny.rows())
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(encoding="utf-8"), re.DOTALL)
    run_page(bare, cells, model_dir(max_position_embeddings=24))
    rewards = bare.value("rewards")["notebook"]
    assert [each < 0 for each in rewards] == [False, False, True, True]
    assert "step 4, group" in Path("report.html").read_text(encoding="utf-8")
