"""Images become the pixels and the tokens that the models' own processors make of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import tiny_vision
import torch
import transformers
from tiny_vision import image

from ding_llm.config import load_config
from ding_llm.errors import InputError
from ding_llm.model.image_processor import image_processor
from ding_llm.model.vision import IMAGE_TYPES

SIZES = [(24, 16), (16, 32), (33, 17), (5, 90), (100, 97), (64, 64), (47, 31), (300, 101)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: str(root / name) if (root / name).exists() else tiny_vision.save_model(root / name, name)


def load(path, **settings):
    source = SimpleNamespace(
        path=path,
        base_path=path,
        config=transformers.AutoConfig.from_pretrained(path),
        tokenizer=transformers.AutoTokenizer.from_pretrained(path),
    )
    return source.tokenizer, image_processor(source, load_config({"data": {"image_processor_kwargs": settings}}))


@pytest.mark.parametrize("architecture", IMAGE_TYPES)
def test_an_image_has_a_placeholder_for_each_feature_and_changes_the_logits(checkpoint, architecture):
    path = checkpoint(architecture)
    tokenizer, processor = load(path)
    model = tiny_vision.load_model(path)
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    assert rendered.count(processor.placeholder) == 1
    assert tokenizer.encode("a+1\n", add_special_tokens=False) == tiny.ids("a+1\n")

    first, second = image(0), image(1, (16, 32))
    tokens, spans = tiny_vision.tokens_and_spans(tokenizer, processor, "<s>a", first, "b", second, "c")
    for span in spans:
        features = model.base_model.get_image_features(**processor.inputs(span.image), return_dict=True).pooler_output
        count = tokens[span.start : span.stop].count(processor.token_id)
        assert 4 <= count <= 20
        assert sum(part.numel() for part in features) == count * tiny.SIZES["hidden_size"]
    logits = model(**tiny_vision.own_inputs(path, tokens, spans)).logits[0, -1]
    other = model(**tiny_vision.own_inputs(path, tokens, [image(2), second])).logits[0, -1]
    assert (logits - other).abs().max() > 1e-3


class QwenWithoutVideo(transformers.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        pass


CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 24}}),
        ("idefics3", {"size": {"longest_edge": 16}}),
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 4096}}),
        ("gemma3", {}),
        ("gemma3", CROPS),
    ],
)
def test_tokens_and_pixels_are_those_of_the_whole_processor(checkpoint, architecture, settings):
    path = checkpoint(architecture)
    tokenizer, processor = load(path, **settings)
    pixels = transformers.AutoImageProcessor.from_pretrained(path)
    if architecture == "gemma3":
        whole = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=9)
    elif architecture == "qwen2_5_vl":
        whole = QwenWithoutVideo(pixels, tokenizer)
    else:
        pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(path)
        whole = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    for size in SIZES:
        picture = image(size=size)
        expected = whole(images=[picture.open()], text=processor.placeholder, return_tensors="pt", **settings)
        assert tokenizer.encode(processor.expansion(picture)) == expected["input_ids"][0].tolist()
        for name, value in processor.inputs(picture).items():
            assert torch.equal(value, expected[name])


def test_a_scaled_gemma4_image_has_a_placeholder_for_each_feature(checkpoint):
    """Gemma 4's whole processor cannot be imported without torchvision."""
    _, processor = load(checkpoint("gemma4"), do_resize=True)
    for size in SIZES:
        patches = (processor.inputs(image(size=size))["image_position_ids"][0, :, 0] >= 0).sum()
        assert processor.expansion(image(size=size)) == f"<|image>{'<|image|>' * (int(patches) // 4)}<image|>"


def test_a_size_overrides_the_max_pixels_of_the_checkpoint(tmp_path):
    path = tiny_vision.save_model(tmp_path, "qwen2_vl")
    file = Path(path, "preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 64, "max_pixels": 4096}))
    for settings, tokens in [
        ({}, 64),
        ({"max_pixels": 1024}, 16),
        ({"size": {"shortest_edge": 64, "longest_edge": 256}}, 4),
    ]:
        assert load(path, **settings)[1].expansion(image(size=(128, 128))) == "<|image_pad|>" * tokens


def test_what_cannot_be_processed_is_refused(checkpoint):
    with pytest.raises(InputError, match="Did you mean 'max_pixels'"):
        load(checkpoint("qwen2_5_vl"), max_pixel=5)
    with pytest.raises(InputError, match=r"1x300 pixels.*aspect ratio"):
        load(checkpoint("qwen2_5_vl"))[1].expansion(image(size=(1, 300)))
    for architecture in tiny_vision.TEXT_ONLY:
        assert tiny_vision.load_model(checkpoint(architecture))(input_ids=torch.tensor([[1, 8]])).logits.any()
        with pytest.raises(InputError, match=f"{architecture} model, which is given only text"):
            load(checkpoint(architecture))
