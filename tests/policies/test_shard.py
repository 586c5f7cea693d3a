"""A rank computes as one process does on the GPU's path. One rank is enough for that, and needs no Ray."""

import os

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
from tiny import assert_close
from torch.distributed.device_mesh import DeviceMesh
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ding_llm.model.language_model import LanguageModel
from ding_llm.model.routing import with_balance_loss
from ding_llm.model.rows import Row
from ding_llm.policies.learner.models import Models
from ding_llm.policies.learner.sharding import group
from ding_llm.policies.learner.sharding.parked import ParkedWeights
from ding_llm.policies.learner.sharding.shard import Shard

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
ROWS = [Row(np.array(row.tokens), np.flatnonzero(row.action_mask)) for row in tiny.experiences()]


@pytest.fixture
def mesh(tmp_path):
    group.join(group.Rendezvous(1, "gloo", 60, str(tmp_path / "store")), 0, CPU)
    yield DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


def with_balance(model, rows):
    return with_balance_loss(LanguageModel.logprobs, model, rows)


def assert_computes_alike(cfg, mesh, tolerance, fn=LanguageModel.logprobs):
    """Against the plain path in fp32. Returns the shard."""
    shard = Shard(cfg, Models(cfg).sizes, "policy", CPU, mesh)
    outputs = shard.forward(ROWS, fn, True, False)
    shard.backward([np.ones_like(output) for output in outputs])
    off = {"model.fast_path": False, "model.compile": None, "model.autocast": False, "model.kernels": "auto"}
    plain = Models(cfg.replace(off)).policy
    expected = fn(plain, ROWS)
    torch.cat(expected).sum().backward()
    assert_close(torch.tensor(np.concatenate(outputs)), torch.cat(expected).detach(), tolerance)
    trained = shard.layout.trained
    gradient = torch.cat([group.local(shard._parameters[name].grad).flatten() for name in trained])
    assert_close(gradient, torch.cat([plain.module.get_parameter(name).grad.flatten() for name in trained]), tolerance)
    return shard


@pytest.mark.parametrize(
    ("architecture", "fn"),
    [
        ("smollm3", LanguageModel.logprobs),  # Its layers differ in windows, and in whether they have positions.
        pytest.param("mixtral", with_balance, marks=pytest.mark.extended),
    ],
)
def test_sharded_layers_are_compiled(architecture, fn, mesh, model_dir, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr("ding_llm.model.gpu.compiled.BACKEND", "aot_eager")
    torch._dynamo.reset()
    cfg = tiny.config(model_dir(architecture), "model.compile=true", "train.activation_checkpointing=true")
    shard = assert_computes_alike(cfg, mesh, 1e-4, fn)
    assert shard.layout.gpu_parts["compilation"] == "on"
    torch._dynamo.reset()
    counters.clear()
    shard.forward(ROWS, fn, False, False)
    assert counters["stats"]["unique_graphs"] > 2 and counters["frames"]["ok"] == counters["frames"]["total"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, Triton's interpreter is off.")
def test_sharded_layers_use_the_triton_kernels(mesh, model_dir):
    pytest.importorskip("triton")
    shard = assert_computes_alike(tiny.config(model_dir("qwen3"), "model.kernels=triton"), mesh, 1e-4)
    assert shard.layout.gpu_parts == {"tree attention": "on", "row head": "on"}


@pytest.mark.parametrize("settings", ["", "lora.rank=2 model.frozen_dtype=bfloat16"])
def test_sharded_layers_compute_in_bf16(settings, mesh, model_dir, monkeypatch):
    monkeypatch.setattr(
        "ding_llm.model.probe.pick_compute_dtype", lambda cfg, device: torch.bfloat16 if cfg.autocast else torch.float32
    )
    shard = assert_computes_alike(tiny.config(model_dir("qwen3"), *settings.split()), mesh, 0.05)
    matrix = shard._module.model.layers[1].mlp.up_proj.weight
    assert shard.layout.precision == torch.bfloat16
    assert matrix.dtype == (torch.bfloat16 if settings else torch.float32)


@pytest.mark.parametrize("architecture", tiny.extended_but(tiny.DISTINCT_FAMILIES, ["gpt_oss", "qwen3_5_text"]))
def test_layers_that_are_gathered_in_bf16_round_about_as_autocast_does(architecture, mesh, model_dir, monkeypatch):
    def gradient_in_one_process():
        model = Models(cfg).policy
        torch.cat(model.logprobs(ROWS)).sum().backward()
        return torch.cat([weight.grad.flatten() for weight in model.module.parameters()])

    cfg = tiny.config(model_dir(architecture))
    exact = gradient_in_one_process()
    monkeypatch.setattr("ding_llm.model.probe.pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    shard = Shard(cfg, Models(cfg).sizes, "policy", CPU, mesh)
    shard.backward([np.ones_like(output) for output in shard.forward(ROWS, LanguageModel.logprobs, True, False)])
    sharded = torch.cat([group.local(weight.grad).flatten() for weight in shard._parameters.values()])
    # The floor is for a token that a router sends to another expert.
    assert 0 < (sharded - exact).norm() < 2 * (gradient_in_one_process() - exact).norm() + 0.05 * exact.norm()


def test_a_trial_in_bf16_keeps_no_copy_of_the_layers(mesh, model_dir, monkeypatch):
    copies, kept = [], []

    class NotingCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                copies.append(StorageWeakRef(result.untyped_storage()))
            return result

    def trial(model, cfg):  # As the check of compiled layers runs them.
        with NotingCopies(), model.autocast():
            model.hidden(ROWS)
            kept.extend(copy for copy in copies if not copy.expired())

    monkeypatch.setattr("ding_llm.model.probe.pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    monkeypatch.setattr("ding_llm.model.probe.start_gpu_path", trial)
    cfg = tiny.config(model_dir("qwen3"))
    Shard(cfg, Models(cfg).sizes, "policy", CPU, mesh)
    assert copies and not kept
    Models(cfg).load("policy")  # A whole model does keep them.
    assert kept


def test_parked_weights_take_the_place_of_earlier_ones():
    parked, first, second = ParkedWeights("."), torch.randn(2, 3), torch.randn(4)
    parked.update({"first": -first, "second": second})
    parked.update({"first": first})
    torch.testing.assert_close(parked.read(["first", "second"]), [first, second], rtol=0, atol=0)
    assert os.fstat(parked._file.fileno()).st_size == first.nbytes + second.nbytes
