"""Examples and pairs with images, as token ids."""

import pytest
import tiny_vision
from tiny_vision import IMAGE, image, png

from ding_llm import InputError, buffer
from ding_llm import middleware as mw
from ding_llm.buffer.stores.sql import table_items
from ding_llm.config import load_config
from ding_llm.data.chat.transcript import Transcriber
from ding_llm.data.loading import to_samples
from ding_llm.data.offline import encode_samples
from ding_llm.data.readers import read_rows
from ding_llm.model.source import model_source

TURNS = ["<image>a", "1", "<image>b", "2"]
ROW = {
    "messages": [{"role": ("user", "assistant")[number % 2], "content": turn} for number, turn in enumerate(TURNS)],
    "images": [png(0), png(1)],
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_vision.save_model(tmp_path_factory.mktemp("vision"), "qwen2_vl")


def config(path, algorithm="sft", **data):
    return load_config({"model": {"path": path}, "algorithm": {"name": algorithm}, "data": data})


def test_a_cut_leaves_no_half_of_an_image(path):
    source = model_source(config(path))  # Held, so that it loads once.
    ((whole,),) = mw.offline_dataset(config(path), [ROW])
    first, second = whole.images
    assert (first.image, second.image) == (image(0), image(1))
    assert source.tokenizer.decode(whole.completion_ids) == "1</s>2</s>"
    for limit in range(second.start, second.stop + 1):
        ((row,),) = mw.offline_dataset(config(path, max_tokens=limit), [ROW])
        assert row.images == (whole.images if limit == second.stop else [first])
        assert (row.tokens == IMAGE).sum() == sum(span.stop - span.start for span in row.images)
        assert row.finish_reason == "length"
    with pytest.raises(InputError, match="cuts off the whole reply"):
        mw.offline_dataset(config(path, max_tokens=first.stop - 1), [ROW])


def test_training_on_all_tokens_leaves_the_images_out(path):
    cfg = config(path)
    source = model_source(cfg)
    samples = to_samples(cfg, *read_rows([ROW]), pairs=False)
    ((row,),) = encode_samples(samples, Transcriber(source.encoder(cfg), source.stop_ids), all_tokens=True)
    assert len(row.images) == 2
    assert row.action_mask[1:].tolist() == (row.tokens[1:] != IMAGE).tolist()


def test_a_table_of_pairs_has_what_the_rows_give(path):
    rows = [{"prompt": "a", "chosen": "1", "rejected": "2", "image": png(seed)} for seed in (0, 1)]
    url = "sqlite:///pairs.db"
    table = {"name": "dpo", "storage_type": "sql", "path": url, "schema_type": "dpo", "tokenizer_path": path}
    buffer.SQLExperienceStorage.load_from_dataset(rows, table)
    for pairs in (table_items(url, None, "dpo")[1], mw.offline_dataset(config(path, "dpo"), rows)):
        assert [[row.images for row in pair] for pair in pairs] == [[[(image(seed), 3, 9)]] * 2 for seed in (0, 1)]
