"""Masks, caps and sinks in the reference path, and how a model's layers come by theirs."""

from importlib import import_module

import numpy as np
import pytest
import textbook
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_close
from transformers import AutoModelForCausalLM

from ding_llm.model import tree_attention
from ding_llm.model.attention import Mask, Settings
from ding_llm.model.cpu.tree_attention import tree_attend_in_c
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.eager.kv_pool import KVPool
from ding_llm.rollout.eager.prefill import attend_in_tree

CPU = torch.device("cpu")
pieces = st.sampled_from([[0], [1, 1, 1], [2, -1, -1, -1, -1, 2], [2, -7, -7, 2]])
trees = st.lists(st.lists(pieces, min_size=1, max_size=4).map(np.concatenate), min_size=1, max_size=4).map(PrefixTree)
masks = st.builds(Mask, st.sampled_from([None, 1, 3]), st.sampled_from([None, 1, 4]), st.booleans())


@given(trees, masks, st.sampled_from([None, 0.5]), st.booleans())
def test_training_and_prefill_match_the_formula(tree, mask, cap, has_sinks):
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(tree), heads, 64, requires_grad=True) for heads in (4, 2, 2))
    settings = Settings(None, mask, cap, torch.randn(4, requires_grad=True) if has_sinks else None)
    inputs, direction = [query, key, value, *[settings.sinks] * has_sinks], torch.randn_like(query)
    nodes = np.arange(len(tree))
    expected = textbook.attention(tree, nodes, query, key, value, settings).float()
    gradients = torch.autograd.grad(expected, inputs, direction)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tree_attention._BLOCK, "cpu", 3)
        for make_attend in (tree_attention.tree_attend, tree_attend_in_c):
            actual = make_attend(tree, 0, CPU)(0, query, key, value, settings)
            assert_close(actual, expected)
            torch.testing.assert_close(torch.autograd.grad(actual, inputs, direction), gradients, rtol=1e-4, atol=1e-5)

        pool = KVPool()
        pool.reserve(len(tree), [])
        slots = torch.randperm(len(tree))
        for chunk in tree.chunks(nodes, 4):
            blocks, states = tree_attention.TreeBlocks(tree, chunk, CPU), (query[chunk], key[chunk], value[chunk])
            with torch.no_grad():
                assert_close(attend_in_tree(pool, blocks, slots, slots[chunk], 0, *states, settings), expected[chunk])


@pytest.mark.parametrize(
    ("family", "config"), [("gemma3", {}), ("gemma4", {"use_bidirectional_attention": "vision"}), ("gemma4", {})]
)
def test_image_tokens_see_each_other_as_under_the_wrappers_masks(family, config, model_dir):
    model = LLMPolicy(tiny.config(model_dir(f"{family}_text", **config))).models.policy
    modeling, body = import_module(f"transformers.models.{family}.modeling_{family}"), model.module.model
    # The first image is longer than the window.
    sequences = [np.array([7, *[-1] * 8, 8, *ending]) for ending in ([-2, -2, -2, 9], [9, 9])]
    tree = PrefixTree(sequences)
    ids = np.where(tree.tokens < 0, np.arange(len(tree)) + 3, tree.tokens)
    with torch.no_grad():
        actual = model.packed(ids, tree.positions, tree_attention.tree_attend(tree, 0, CPU))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            inputs = torch.tensor(ids[path])[None]
            blocks = modeling.get_block_sequence_ids_for_mask(torch.tensor(sequence < 0).long()[None], CPU)
            own = modeling.create_masks_for_vision_model(
                body.config, body.embed_tokens(inputs), None, None, None, blocks
            )
            is_causal = family == "gemma4" and not config
            assert_close(actual[path], body(inputs, attention_mask=None if is_causal else own)[0][0])


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_a_call_that_brings_no_attention_keeps_the_models_caps_and_sinks(architecture, model_dir):
    path, ids = model_dir(architecture), torch.tensor([[0, 0, *range(9, 16)], [*range(7, 16)]])
    own, policy = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager"), LLMPolicy(tiny.config(path))
    assert policy.models.policy.shares_prefixes
    with torch.no_grad():
        expected, actual = (model(ids, attention_mask=ids > 0, output_attentions=True) for model in (own, policy.model))
    torch.testing.assert_close(actual.logits, expected.logits)
    torch.testing.assert_close(actual.attentions, expected.attentions)


@pytest.mark.parametrize(
    ("architecture", "without"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 99}),
        ("llama4_text", {"attention_chunk_size": 99}),
        ("llama4_text", {"attn_temperature_tuning": False}),
    ],
)
def test_the_tiny_configs_make_their_features_matter(architecture, without, model_dir):
    path, row = model_dir(architecture), tiny.experiences()[3]
    models = (AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", **own) for own in ({}, without))
    usual, changed = (tiny.own_logprobs(model, row) for model in models)
    assert (usual - changed).abs().max() > 0.01
