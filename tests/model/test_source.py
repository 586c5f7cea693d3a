"""The parts of a run share a model's source for as long as its path names the same model."""

import tiny

from ding_llm.model.source import model_source


def test_the_same_folder_gives_the_same_source(make_cfg):
    assert model_source(make_cfg()) is model_source(make_cfg())


def test_a_folder_that_was_written_again_is_read_again():
    cfg = tiny.config(tiny.save_model("model"))
    old = model_source(cfg)
    tiny.save_model("model", "qwen3")
    assert (old.config.model_type, model_source(cfg).config.model_type) == ("llama", "qwen3")


def test_a_relative_path_follows_the_working_directory(monkeypatch):
    tiny.save_model("other/model", "qwen3")
    cfg = tiny.config(tiny.save_model("model"))
    old = model_source(cfg)
    monkeypatch.chdir("other")
    assert (old.config.model_type, model_source(cfg).config.model_type) == ("llama", "qwen3")
