"""What the vLLM engine does beyond the contract in test_engine.py: take a learner's weights, sleep, and fail."""

import ipaddress
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
import tiny
import torch
from forked_vllm import forked_vllm, fresh_vllm  # noqa: F401
from test_engine import PROMPT, VLLM, assert_sampled_by, assert_sampled_within_sets, drain, load

from ding_llm import InputError
from ding_llm.data import Problem, collate
from ding_llm.framework import task
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.vllm import engine as vllm_engine
from ding_llm.rollout.vllm import transfer
from ding_llm.rollout.vllm.engine import VllmEngine
from ding_llm.rollout.vllm.process import VllmError
from ding_llm.rollout.vllm.settings import engine_arguments

pytestmark = pytest.mark.vllm
# On a GPU, vLLM computes with an adapter in 16 bits.
LORA_TOLERANCE = 0.02 if torch.cuda.is_available() else 1e-3


@pytest.fixture
def model_dir(model_dir):
    return partial(model_dir, head_dim=32)


@pytest.fixture
def make_policy():
    made = []

    def make(path, *overrides):
        made.append(LLMPolicy(tiny.config(path, *VLLM, "train.lr=1e-2", *overrides)))
        return made[-1]

    yield make
    for policy in made:
        policy.close()


def gap(rows, model):
    """The largest difference between the sampler's log-probs and the model's."""
    with torch.no_grad():
        return max(
            abs(row.logprobs[row.action_mask] - tiny.own_logprobs(model, row).cpu().numpy()).max() for row in rows
        )


def sample(policy):
    return policy.rollout([Problem("abc 12+34=?\n" * 12)])  # Long enough to be cached.


def assert_follows_training(learner, sampler=None, tolerance=1e-3, least_change=0.01):
    """Before, and after each of 3 updates. A `sampler` of its own gets the weights as a collector does."""
    rows = sample(sampler or learner)
    assert gap(rows, learner.model) < tolerance
    for version in (1, 2, 3):
        learner.forward(collate(tiny.experiences(seed=version)))
        assert gap(rows, learner.model) > least_change
        if sampler:
            arrays = {name: each.cpu().numpy().copy() for name, each in learner.sampler_weights().items()}
            for each in arrays.values():
                each.flags.writeable = False
            sampler.load_sampler_weights(version, {name: torch.from_numpy(each) for name, each in arrays.items()})
        rows = sample(sampler or learner)
        assert gap(rows, learner.model) < tolerance
        assert {each for row in rows for each in row.versions[row.action_mask]} == {version}


def processes(engine):
    first = psutil.Process(engine._process.pid)
    return [first, *first.children(recursive=True)]


def assert_ended(watched):
    """An orphan may stay a zombie, in a container whose first process reaps none."""
    _, left = psutil.wait_procs(watched, 0)
    for _ in range(600):
        if not (left := [each for each in left if each.status() != psutil.STATUS_ZOMBIE]):
            return
        _, left = psutil.wait_procs(left, 0.1)
    pytest.fail(f"Still running: {left}")


def test_tied_embeddings_follow_training_and_reward_rises(make_policy, model_dir):
    policy = make_policy(model_dir(tie_word_embeddings=True), "rollout.samples_per_prompt=8")
    assert isinstance(policy.engine, VllmEngine)
    assert_follows_training(policy)
    history = tiny.run_loop(policy.cfg, policy, steps=25)
    assert history[-1]["reward"] > history[0]["reward"] + 0.3 and max(each["logprob_gap"] for each in history) < 1e-3


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(("architecture", "lora"), [("qwen3_moe", []), ("llama", ["lora.rank=4", "lora.alpha=6"])])
def test_collector_takes_weights_and_loads_no_model(architecture, lora, make_policy, model_dir, monkeypatch):
    monkeypatch.setattr(task.router, "is_active", True)  # As in a collector.
    path = model_dir(architecture, **({} if lora else {"moe_intermediate_size": 32, "use_sliding_window": False}))
    collector = make_policy(path, "distributed.collectors=1", *lora)
    assert_follows_training(make_policy(path, *lora), collector, LORA_TOLERANCE if lora else 1e-3)
    assert not collector.models.loaded("policy")


def test_saved_adapter_is_sampled_from_and_goes_on_training_in_flight(make_policy, model_dir):
    first = make_policy(model_dir(tie_word_embeddings=True), "lora.rank=4", "lora.target_modules=v_proj,down_proj")
    first.forward(collate(tiny.experiences()))
    first.save_model("adapter")
    policy = make_policy("./adapter")
    assert_follows_training(policy, tolerance=LORA_TOLERANCE)
    policy.engine.submit(Request(PROMPT, 30))
    policy.engine.step()
    policy.forward(collate(tiny.experiences()))
    (reply,) = drain(policy.engine)
    assert (reply.versions[0], reply.versions[-1]) == (3, 4)
    assert_sampled_by(policy.model.cpu(), PROMPT, reply, version=4, tolerance=LORA_TOLERANCE)


def test_sleep_keeps_the_requests_and_wakes_with_the_current_weights(make_policy, model_dir):
    path, other = model_dir(), load(model_dir(seed=1))
    engine = make_policy(path).engine
    for version, model in enumerate([load(path), other]):  # The checkpoint's weights, and then given ones.
        engine.update_weights(version, model.state_dict() if version else None)
        engine.submit(Request(PROMPT, 30))
        engine.step()
        engine._sender.send(load(model_dir(seed=2)).state_dict())  # A CPU frees nothing, so spoil what a GPU drops.
        engine._sender.holds_checkpoint = not version
        engine.sleep()
        engine.sleep()
        (reply,) = drain(engine)
        assert reply.versions == [version] * 30
        assert_sampled_by(model, PROMPT, reply)
    for temperature in (0.001, 2.5):
        with pytest.raises(InputError, match=r"rollout\.temperature"):
            engine.submit(Request(PROMPT, 5, temperature))
    engine.update_weights(2, {name: each * torch.nan for name, each in other.state_dict().items()})
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(engine, [Request(PROMPT, 5)])


def test_small_cache_cuts_the_context_and_makes_requests_take_turns(make_policy, model_dir, caplog):
    engine = make_policy(model_dir(), "vllm.kv_cache_gb=0.0003").engine
    assert "Raise vllm.kv_cache_gb" in caplog.text
    with pytest.raises(InputError, match=r"vllm\.kv_cache_gb"):
        engine.submit(Request([5] * 400, 5))
    requests = [Request(PROMPT, 100, seed=seed) for seed in range(6)]
    for request, reply in zip(requests, generate(engine, requests), strict=True):
        assert reply.tokens == generate(engine, [request])[0].tokens
        assert_sampled_by(load(model_dir()), PROMPT, reply)
    assert 200 < len(generate(engine, [Request(PROMPT, 500)])[0].tokens) < 320


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_tensor_parallel_workers_follow_training_stay_on_loopback_and_end(make_policy, model_dir, fresh_vllm):  # noqa: F811
    policy = make_policy(model_dir(tie_word_embeddings=True), "vllm.tensor_parallel_size=2")
    assert_follows_training(policy)
    watched, folder = processes(policy.engine), policy.engine._process.folder
    addresses = [
        address.ip for each in watched for c in each.net_connections() for address in (c.laddr, c.raddr) if address
    ]
    assert len(watched) > 2 and all(ipaddress.ip_address(each).is_loopback for each in addresses)
    policy.close()
    assert_ended(watched)
    assert not folder.exists()


def test_death_is_an_error_and_the_next_step_starts_again_with_the_current_weights(make_policy, model_dir):
    engine, other = make_policy(model_dir()).engine, load(model_dir(seed=1))
    engine.update_weights(1, other.state_dict())
    engine.submit(Request(PROMPT, 30))
    engine.step()
    processes(engine)[0].kill()
    with pytest.raises(VllmError, match="died in `step` with exit status -9"):
        engine.step()
    (reply,) = drain(engine)
    assert reply.versions == [1] * 30
    assert_sampled_by(other, PROMPT, reply)

    watched = processes(engine)
    watched[0].suspend()
    engine._process._timeout_s = 0.1
    with pytest.raises(TimeoutError, match=r"vllm\.timeout_s"):
        generate(engine, [Request(PROMPT, 5)])
    assert_ended(watched)


def test_failed_start_names_its_cause(make_policy, model_dir):
    with pytest.raises(InputError, match=r"(?s)cannot start.*no_such_argument.*rollout\.engine=torch"):
        sample(make_policy(model_dir(), "vllm.args={no_such_argument: 1}"))


def test_vllm_ends_with_an_owner_that_is_killed():
    script = (
        "import os, time; from ding_llm.rollout.vllm.process import VllmProcess;"
        "process = VllmProcess(os.environ, 600); process.call('shut_down'); print(process.folder); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-u", "-c", script], stdout=subprocess.PIPE, text=True) as owner:
        folder = owner.stdout.readline().strip()
        watched = psutil.Process(owner.pid).children()
        owner.send_signal(signal.SIGKILL)
    assert_ended(watched)
    assert watched and folder and not os.path.exists(folder)


def test_vllm_accepts_the_arguments_that_a_gpu_would_get(model_dir):
    from vllm import EngineArgs

    cfg = tiny.config(model_dir(), *VLLM)
    assert EngineArgs(**engine_arguments(cfg, ModelSource(cfg.model.path), torch.device("cuda"))).enable_sleep_mode


@pytest.mark.cuda
@pytest.mark.parametrize("has_ipc", [True, False])
def test_weights_go_by_ipc_or_else_by_a_file_with_a_warning(has_ipc, make_policy, model_dir, monkeypatch, caplog):
    def refuse(tensor):
        raise RuntimeError("CUDA error: invalid resource handle")

    if not has_ipc:
        monkeypatch.setattr(transfer, "reduce_tensor", refuse)
    assert_follows_training(make_policy(model_dir()))
    assert ("CUDA IPC does not work here" in caplog.text) != has_ipc


@pytest.mark.cuda
@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]])
def test_auto_takes_vllm_which_follows_training_in_bf16(lora, make_policy, model_dir):
    policy = make_policy(model_dir(), "rollout.engine=auto", "model.autocast=true", *lora)
    assert isinstance(policy.engine, VllmEngine)
    assert max(each["logprob_gap"] for each in tiny.run_loop(policy.cfg, policy, steps=4)) < 0.05


@pytest.mark.cuda
def test_sleep_and_close_give_the_gpu_back(make_policy, model_dir):
    policy = make_policy(model_dir(), "vllm.kv_cache_gb=2")

    def free_gb():
        return torch.cuda.mem_get_info()[0] / 2**30

    assert_follows_training(policy)
    for release in (policy.engine.sleep, policy.close):
        assert gap(sample(policy), policy.model) < 1e-3
        awake, watched = free_gb(), processes(policy.engine)
        release()
        assert free_gb() > awake + 1.5
    assert_ended(watched)


def test_a_collector_samples_with_vllm_for_a_sharded_learner(make_policy, model_dir, caplog):
    shares = "distributed.gpus_per_collector=0.4", "distributed.gpus_per_learner=0.3"
    roles = "distributed.collectors=1", "distributed.learners=2", *shares * torch.cuda.is_available()
    policy = make_policy(model_dir(), *roles)
    history = tiny.run_loop(policy.cfg, policy, lambda completions: [sum(each.encode()) % 7 for each in completions], 3)
    assert all(each["logprob_gap"] < 1e-3 and each["grad_norm"] > 0 for each in history)
    assert "Collector 1: Starting vLLM" in caplog.text and "Collector 1: Loaded" not in caplog.text
    rows = sample(policy)  # A script's own rollout.
    assert isinstance(policy.engine, VllmEngine) and not policy.models.loaded("policy")
    assert gap(rows, policy.model) < 1e-3


@pytest.mark.parametrize("lora", [[], pytest.param(["lora.rank=4"], marks=pytest.mark.extended)])
def test_vllm_beside_ranks_sleeps_and_follows_them_with_no_whole_copy(lora, make_policy, model_dir):
    shares = ["distributed.gpus_per_learner=0.3"] * torch.cuda.is_available()
    policy = make_policy(model_dir(), "distributed.learners=2", *lora, *shares)
    history = tiny.run_loop(policy.cfg, policy, lambda completions: [sum(each.encode()) % 7 for each in completions], 3)
    tolerance = LORA_TOLERANCE if lora else 1e-3
    assert all(each["logprob_gap"] < tolerance and each["grad_norm"] > 0 for each in history)
    assert isinstance(policy.engine, VllmEngine) and policy.engine._asleep and not policy.models.loaded("policy")
    assert gap(sample(policy), load(model_dir())) > 10 * tolerance


def test_kept_sets_are_whole_across_ties_and_parts_or_else_refused(make_policy, model_dir, monkeypatch):
    monkeypatch.setattr(vllm_engine, "_ROOM_FOR_TIES", 1)
    monkeypatch.setattr(vllm_engine, "_LOGPROBS_PER_PART", 40)
    engine, model = make_policy(model_dir()).engine, load(model_dir())
    model.lm_head.weight.data[10:16] = model.lm_head.weight.data[10]
    engine.update_weights(1, model.state_dict())
    request = Request(PROMPT, 40, top_k=3)
    (reply,) = generate(engine, [request])
    assert len(reply.tokens) == 40 and min(reply.kept_counts) == 3 and max(reply.kept_counts) >= 6
    assert_sampled_within_sets(model, request, reply)

    fields = vllm_engine.sampling_fields  # As if the log-probs were those from before the cut.
    monkeypatch.setattr(vllm_engine, "sampling_fields", lambda *args: fields(*args) | {"top_k": 0})
    with pytest.raises(InputError, match="does not tell which tokens its sampler kept"):
        generate(engine, [request])
