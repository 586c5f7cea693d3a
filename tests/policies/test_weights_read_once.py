"""A policy takes weights that arrive while it reads them, and keeps no copy."""

import weakref

import pytest
import tiny
import torch

from ding_llm.model.weight_stream import LazyWeights, by_layer, shapes_of
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engine import WeightsLost


def arriving(weights):
    """Each weight can be fetched once, and only after the layer before it has been dropped."""
    waiting, given = dict(weights), []

    def fetch(names, dtype):
        assert not any(tensor() is not None for tensor in given)
        layer = [waiting.pop(name).clone() for name in names]
        given.extend(map(weakref.ref, layer))
        return layer

    return LazyWeights(shapes_of(weights), fetch, once=True), waiting


@pytest.fixture
def trained(model_dir):
    return LLMPolicy(tiny.config(model_dir(seed=1))).sampler_weights()


def test_the_built_in_engines_model_loads_and_takes_them_at_once(trained, make_cfg):
    policy = LLMPolicy(make_cfg())
    weights, waiting = arriving(trained)
    policy.load_sampler_weights(3, weights)
    assert not waiting and policy.version == 3
    torch.testing.assert_close(policy.sampler_weights(), trained, rtol=0, atol=0)


def test_an_engine_with_its_own_model_gets_them_and_no_other_model_goes_stale(trained, make_cfg):
    class Engine:
        def update_weights(self, version, weights=None):
            self.version, self.weights = version, {}
            for layer in by_layer(weights or {}):
                self.weights |= {name: weight.clone() for name, weight in layer.items()}
                del layer

    policy = LLMPolicy(make_cfg())
    policy.engine = Engine()
    policy.load_sampler_weights(3, arriving(trained)[0])
    torch.testing.assert_close(policy.engine.weights, trained, rtol=0, atol=0)
    assert policy.engine.version == policy.version == 3 and not policy.models.loaded("policy")
    with pytest.raises(WeightsLost):
        policy.model  # noqa: B018
    policy.load_sampler_weights(3, arriving(trained)[0])
    torch.testing.assert_close(dict(policy.model.named_parameters()), trained, rtol=0, atol=0)
