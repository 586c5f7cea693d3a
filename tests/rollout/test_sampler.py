"""The sampler, and its version in C."""

import numpy as np
import pytest
import torch

from ding_llm.model.cpu import sampler as cpu_sampler
from ding_llm.model.cpu.c_build import vector_lanes
from ding_llm.rollout import sampler

needs_c = pytest.mark.skipif(not vector_lanes(), reason="it is built only on Linux, with AVX2")


@pytest.fixture(params=["torch", pytest.param("c", marks=needs_c)])
def sample(request):
    chosen = cpu_sampler.sampler_in_c(sampler.sample) if request.param == "c" else sampler.sample
    assert (chosen is sampler.sample) == (request.param == "torch")
    return chosen


def test_sampler_follows_the_distribution_and_never_picks_a_forbidden_token(sample):
    logits = torch.tensor([-torch.inf, 0.0, 1.0, -torch.inf, 2.0, -torch.inf])
    points = [*(np.arange(1000) / 1000).tolist(), float(np.nextafter(1, 0))]
    temperatures, points = torch.full((1001, 1), 0.5), torch.tensor(points, dtype=torch.float64)[:, None]
    tokens, logprobs = (tensor.tolist() for tensor in sample(logits.expand(1001, -1), temperatures, points, False))
    expected = (logits / 0.5).softmax(-1)
    assert set(tokens) == {1, 2, 4}
    assert np.bincount(tokens, minlength=6) / 1001 == pytest.approx(expected.numpy(), abs=0.002)
    assert logprobs == pytest.approx(expected.log()[tokens].tolist(), abs=1e-6)


@pytest.mark.parametrize("width", [128, 700, 1024])
@pytest.mark.parametrize("by_columns", [False, True])
def test_sampler_inverts_the_cdf_of_the_whole_vocabulary(width, by_columns, sample):
    torch.manual_seed(0)
    logits, points = torch.randn(500, width) * 3, torch.rand(500, 1, dtype=torch.float64)
    logits[:, 100:400] = logits[:, -3:] = logits[:, :2] = -torch.inf
    points[:2, 0] = torch.tensor([0, np.nextafter(1, 0)])
    temperatures = torch.full((500, 1), 0.7)
    tokens, logprobs = sample(logits.T.contiguous().T if by_columns else logits, temperatures, points, False)
    probs = (logits.double() / 0.7).softmax(-1)
    own, end = probs.gather(-1, tokens[:, None]), probs.cumsum(-1).gather(-1, tokens[:, None])
    assert ((own > 0) & (end - own - 1e-6 <= points) & (points <= end + 1e-6)).all()
    torch.testing.assert_close(logprobs, own[:, 0].log().float())


def test_greedy_and_cold_rows_take_the_first_likeliest_token(sample):
    logits = torch.randn(3, 310, generator=torch.Generator().manual_seed(0))[:, :300]
    logits[:, 200] = logits[0, 299] = 9
    tokens, logprobs = sample(logits, torch.tensor([[0], [0], [1e-9]]), torch.full((3, 1), 0.99).double(), True)
    assert tokens.tolist() == [200] * 3
    assert logprobs.tolist() == pytest.approx([*logits.log_softmax(-1)[:2, 200].tolist(), 0], abs=1e-6)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_gives_nan(temperature, sample):
    logits = torch.zeros(5, 300)
    logits[0, 140], logits[1, 140], logits[2], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    tokens, logprobs = sample(logits, torch.full((5, 1), temperature), torch.full((5, 1), 0.1).double(), True)
    assert logprobs.isnan().tolist() == [True] * 4 + [False] and 0 <= tokens.min() <= tokens.max() < 300


@needs_c
def test_a_build_that_samples_wrongly_is_not_used(tmp_path, monkeypatch, caplog):
    (tmp_path / "sampler.c").write_text(
        cpu_sampler._SOURCE.read_text().replace("1 / temperatures[r]", "temperatures[r]")
    )
    monkeypatch.setattr(cpu_sampler, "_SOURCE", tmp_path / "sampler.c")
    assert cpu_sampler.sampler_in_c(sampler.sample) is sampler.sample and "failed its trial" in caplog.text
