"""Images in prompts, examples and episodes: their tokens, and their places among the ids."""

from functools import cache

import playing
import pytest
import tiny
import tiny_vision
import transformers
from tiny_vision import IMAGE, image

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Problem
from ding_llm.data.images import ImageSpan
from ding_llm.model.image_processor import image_processor
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def user(*pieces):
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece}
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return cache(lambda architecture="idefics3": tiny_vision.save_model(tmp_path_factory.mktemp("model"), architecture))


def expected(cfg, *pieces):
    """The ids and spans of texts and images in a row."""
    source = model_source(cfg)
    tokens, spans = tiny_vision.tokens_and_spans(source.tokenizer, image_processor(source, cfg), *pieces)
    return list(tokens), list(spans)


@pytest.mark.parametrize("size", [(40, 30), (700, 300)])
def test_ids_are_those_of_smolvlms_own_processor(size):
    cfg = tiny.config(SMOLVLM)
    source = model_source(cfg)
    images = [image(0, size), image(1, (20, 50))]
    messages = [user(images[0], "Count.", images[1]), {"role": "assistant", "content": "2"}, user("Sure?")]
    encoder = source.encoder(cfg)
    ids = encoder.encode(Problem(messages))

    pixels = transformers.AutoImageProcessor.from_pretrained(SMOLVLM)
    processor = transformers.Idefics3Processor(pixels, source.tokenizer, 64, source.tokenizer.chat_template)
    messages[1] = user("2") | {"role": "assistant"}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert ids == processor(text=text, images=[picture.open() for picture in images])["input_ids"][0]
    first, second = encoder.image_spans(ids, messages)
    assert [first.image, second.image] == images
    assert source.tokenizer.decode(ids[first.stop : second.start]).startswith("<fake_token_around_image>Count.")
    assert source.config.image_token_id not in ids[: first.start] + ids[first.stop : second.start] + ids[second.stop :]


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_5_vl", "gemma3", "gemma4"])
def test_text_that_spells_an_images_token_stays_text(architecture, vision_model):
    cfg = tiny.config(vision_model(architecture))
    source = model_source(cfg)
    encoder = source.encoder(cfg)
    spelled = encoder.image_format().placeholder + source.tokenizer.decode([IMAGE])
    messages = [user(spelled), {"role": "assistant", "content": spelled}, user(image(0), spelled)]
    ids = encoder.encode(Problem(messages))
    (span,) = encoder.image_spans(ids, messages)
    alone = encoder.encode(Problem([user(image(0))]))
    assert IMAGE not in ids[: span.start] + ids[span.stop :] and ids.count(IMAGE) == alone.count(IMAGE) > 1


def test_limits_count_an_images_tokens(vision_model):
    problems = [Problem([user("a")]), Problem([user("a", image(0))], index=1)]
    length = len(model_source(cfg := tiny.config(vision_model())).encoder(cfg).encode(problems[1]))
    for limit, kept in (length, 2), (length - 1, 1):
        cfg = tiny.config(vision_model(), f"data.max_prompt_tokens={limit}")
        assert len(model_source(cfg).encoder(cfg).fitting(problems)) == kept and length > 15


def test_image_that_cannot_be_shown_is_refused(vision_model, make_cfg, monkeypatch):
    problems = [Problem([user("a", image(0))])]
    with pytest.raises(InputError, match="is given only text"):
        model_source(cfg := make_cfg()).encoder(cfg).fitting(problems)
    source = model_source(cfg := tiny.config(vision_model(), "data.use_chat_template=false"))
    with pytest.raises(InputError, match="images need a chat template"):
        source.encoder(cfg).fitting([Problem(problems[0].prompt, text_prompt="a")])
    monkeypatch.setattr(source.tokenizer, "chat_template", tiny.TEMPLATE)
    with pytest.raises(InputError, match="hold 1 images, but the chat template writes <image> 0 times"):
        source.encoder(cfg).fitting(problems)


def test_example_has_the_images_of_all_its_turns(vision_model):
    cfg = tiny.config(vision_model(), "algorithm.name=sft")
    answers = [{"role": "assistant", "content": text} for text in "bd"]
    ((row,),) = mw.offline_dataset(
        cfg, [{"messages": [user("a", image(0)), answers[0], user(image(1), "c"), answers[1]]}]
    )
    pieces = "<s><user>a", image(0), "</s><assistant>b</s><user>", image(1), "c</s><assistant>d</s>"
    assert (row.tokens.tolist(), list(row.images)) == expected(cfg, *pieces)
    assert model_source(cfg).tokenizer.decode(row.tokens[row.action_mask]) == "b</s>d</s>"


def test_sampled_placeholder_is_no_image_and_a_changed_image_begins_a_row(vision_model):
    async def workflow(episode):
        await episode.reply()
        episode.messages.append(user(tiny_vision.pil_image(1)))
        await episode.reply()
        episode.messages[0] = user(image(2))
        episode.messages.append(user("d"))
        await episode.reply()

    policy = LLMPolicy(tiny.config(vision_model()))
    policy.engine = playing.ScriptedEngine(policy.tokenizer, ["a<image>", "b", "c"])
    first, second = playing.play(policy, [Problem([user(image(0))])], 1, workflow=workflow)
    shown = first.images[1].image
    assert shown.open().tobytes() == tiny_vision.pil_image(1).tobytes()
    before, (one,) = expected(policy.cfg, "<s><user>", image(0), "</s><assistant>a")
    after, (two,) = expected(policy.cfg, "</s><user>", shown, "</s><assistant>b</s>")
    offset = len(before) + 1
    assert first.tokens.tolist() == [*before, IMAGE, *after]
    assert list(first.images) == [one, ImageSpan(shown, two.start + offset, two.stop + offset)]
    pieces = (
        "<s><user>",
        image(2),
        "</s><assistant>a</s><user>",
        shown,
        "</s><assistant>b</s><user>d</s><assistant>c</s>",
    )
    assert (second.tokens.tolist(), list(second.images)) == expected(policy.cfg, *pieces)


def test_placeholder_at_which_a_reply_is_cut_is_no_image(vision_model):
    async def workflow(episode):
        await episode.reply(max_new_tokens=2)
        episode.messages.append(user(image(0)))
        await episode.reply()

    policy = LLMPolicy(tiny.config(vision_model()))
    policy.engine = playing.ScriptedEngine(policy.tokenizer, ["a<image>", "b"])
    (row,) = playing.play(policy, [Problem("c")], 1, workflow=workflow)
    pieces = "<s><user>c</s><assistant>a<image></s><user>", image(0), "</s><assistant>b</s>"
    assert (row.tokens.tolist(), list(row.images)) == expected(policy.cfg, *pieces)


@pytest.mark.parametrize("with_text", [False, True])
@pytest.mark.parametrize("template", ["qwen2_5_vl", "qwen3_vl"])
def test_tool_may_return_an_image(template, with_text, vision_model, monkeypatch):
    def look():
        """Looks."""
        return ["Seen:", tiny_vision.pil_image(1), 7] if with_text else tiny_vision.pil_image(1)

    policy = LLMPolicy(tiny.config(vision_model("qwen2_vl"), "rollout.max_new_tokens=99"))
    source = model_source(policy.cfg)
    tokenizer = playing.byte_tokenizer(playing.template_source(template), "<|im_end|>", ["<|image_pad|>"])
    image_token = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    monkeypatch.setattr(source.config, "image_token_id", image_token)
    for name, value in ("tokenizer", tokenizer), ("stop_ids", frozenset()), ("context_tokens", 4096):
        monkeypatch.setattr(source, name, value)
    policy.engine = playing.ScriptedEngine(tokenizer, ['<tool_call>{"name": "look"}</tool_call>', "Fine."])
    (row,) = playing.play(policy, [Problem("Q")], 1, tools=[look])
    (span,) = row.images
    assert span.image.open().tobytes() == tiny_vision.pil_image(1).tobytes()
    assert set(row.tokens[span.start : span.stop]) == {image_token}
    before, after = tokenizer.decode(row.tokens[: span.start]), tokenizer.decode(row.tokens[span.stop :])
    assert before.rpartition("<tool_response>")[2].strip() == "Seen:" * with_text + "<|vision_start|>"
    assert after.partition("</tool_response>")[0].strip() == "<|vision_end|>" + "7" * with_text


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v5"])
def test_an_image_in_a_result_is_shown_also_where_the_template_would_drop_it(template, vision_model, monkeypatch):
    cfg = tiny.config(vision_model("gemma4"))
    source = model_source(cfg)
    monkeypatch.setattr(source.tokenizer, "chat_template", playing.template_source(template))
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    image = tiny_vision.image(1)
    messages = [user("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}, user(image) | {"role": "tool"}]
    text = source.encoder(cfg).render(messages, Problem("Q"), add_generation_prompt=True)
    assert image_processor(source, cfg).expansion(image) in text
    assert ("<tool_response>" in text) == (template == "gemma4")
