"""Images in datasets: every way to give one leads to the same messages and pixels, or to an error that says why."""

import base64
import json
import os
import pickle
import struct
import zlib
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import datasets
import gymnasium
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tiny
from tiny_vision import image, pil_image, png

from ding_llm import InputError, buffer
from ding_llm.buffer.curriculum.task_pipeline import curated_rows
from ding_llm.config import load_config
from ding_llm.data import Experience, Problem, load_problems
from ding_llm.data.chat.messages import as_content, checked_messages, images_in
from ding_llm.data.fingerprint import fingerprint
from ding_llm.data.images import MAX_BYTES, Image
from ding_llm.data.loading import to_samples
from ding_llm.data.overlap import HeldOut, without
from ding_llm.data.readers import read_rows
from ding_llm.envs import InWords
from ding_llm.rewards.calling import Caller
from ding_llm.rewards.function import Function
from ding_llm.rewards.workers import Workers

FIRST, SECOND = image(0), image(1)
DATA_URL = "data:image/png;base64," + base64.b64encode(png(0)).decode()


def user(*parts):
    return {
        "role": "user",
        "content": [as_content(part, "")[0] if isinstance(part, Image) else text(part) for part in parts],
    }


def text(part):
    return {"type": "text", "text": part} if isinstance(part, str) else part


def load(source, **data):
    return load_problems({"data": data}, source)


def samples(source, pairs=False):
    return to_samples(load_config({}), *read_rows(source), pairs)


def pixels_of(problem):
    return [np.asarray(found.open()).tolist() for found in images_in(problem.prompt)]


@pytest.fixture
def folder():
    Path("set/pictures").mkdir(parents=True)
    Path("set/pictures/a b.png").write_bytes(png(0))
    Path("set/pictures/c.png").write_bytes(png(1))
    return Path("set").absolute()


CELLS = {
    "relative": lambda folder: "pictures/a b.png",
    "windows": lambda folder: "pictures\\a b.png",
    "absolute": lambda folder: str(folder / "pictures/a b.png"),
    "home": lambda folder: "~/pictures/a b.png",
    "file URL": lambda folder: (folder / "pictures/a b.png").as_uri(),
    "data URL": lambda folder: DATA_URL,
    "list": lambda folder: ["pictures/a b.png"],
    "datasets": lambda folder: {"bytes": None, "path": "pictures/a b.png"},
    "verl": lambda folder: [{"image": "pictures/a b.png"}],
}


@pytest.mark.parametrize("cell", CELLS)
def test_a_file_names_its_images_from_its_own_folder(cell, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (problem,) = load(tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "q", "Image": CELLS[cell](folder)}]))
    assert problem.prompt == [user(FIRST, "q")]
    assert load([problem])[0].prompt == problem.prompt


@pytest.mark.parametrize("form", ["pil", "opened", "array", "bytes", "path", "problem"])
def test_images_in_memory(form, folder):
    cell = {
        "pil": pil_image(0),
        "problem": pil_image(0),
        "opened": PIL.Image.open(folder / "pictures/a b.png"),
        "array": np.asarray(pil_image(0)),
        "bytes": png(0),
        "path": Path("set/pictures/a b.png"),
    }[form]
    row = {"prompt": "q", "image": cell}
    (problem,) = load([Problem("q", row=row) if form == "problem" else row])
    assert pixels_of(problem) == [np.asarray(pil_image(0)).tolist()]
    assert row["image"] is cell


@pytest.mark.parametrize("form", ["csv", "array csv", "parquet", "dataset", "saved", "image folder", "frame"])
def test_tables_and_folders(form, folder):
    paths = [["pictures/a b.png", "pictures/c.png"], [], ["pictures/c.png"]]
    frame = pd.DataFrame({"question": ["q", "r", "s"], "answer": ["007", "1", "2"], "images": paths})
    table = datasets.Dataset.from_dict(frame.to_dict("list") | {"images": [[png(0), png(1)], [], [png(1)]]})
    table = table.cast_column("images", datasets.List(datasets.Image()))
    source = folder / "rows.csv"
    if form == "csv":
        frame.to_csv(source, index=False)
    elif form == "array csv":
        frame.assign(images=list(map(np.array, paths))).to_csv(source, index=False)
    elif form == "parquet":
        table.to_parquet(source := folder / "rows.parquet")
    elif form == "saved":
        table.save_to_disk(source := "saved")
    elif form == "image folder":
        frame.rename(columns={"images": "file_names"}).to_csv(folder / "metadata.csv", index=False)
        source = folder
    else:
        source = table if form == "dataset" else table.to_pandas()
    problems = load(source)
    assert [problem.prompt for problem in problems] == [[user(FIRST, SECOND, "q")], "r", [user(SECOND, "s")]]
    assert problems[0].answer == "007"


OPEN = {"type": "image", "text": None, "image": None}
BOTH = [png(0), png(1)]
LAYOUTS = {
    "TRL": {"prompt": [user("a", OPEN, {"type": "text", "text": "b", "image": None}, OPEN)], "images": BOTH},
    "filled": {"prompt": [user("a", {"type": "image", "image": png(0)}, "b", {"image": png(1)})]},
    "twice": {"prompt": [user("a", FIRST, "b", SECOND)], "images": BOTH},
    "OpenAI": {"messages": [user("a", {"type": "image_url", "image_url": {"url": DATA_URL}}, "b", SECOND)]},
    "verl": {"prompt": [{"role": "user", "content": "a<image>b<image>"}], "images": BOTH},
    "string": {"problem": "a<image>b<image>", "images": BOTH},
    "ShareGPT": {"conversations": [{"from": "human", "value": "a<image>b<image>"}], "images": BOTH},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_one_form(layout):
    assert load([LAYOUTS[layout]])[0].prompt == [user("a", FIRST, "b", SECOND)]


def test_paths_in_messages_start_from_the_file(folder):
    messages = [user({"type": "image", "path": "pictures/c.png"}, "q"), {"role": "assistant", "content": "a"}]
    for cell in (messages, json.dumps(messages)):
        (sample,) = samples(tiny.write_jsonl(folder / "rows.jsonl", [{"messages": cell}]))
        assert sample.replies[0][0] == user(SECOND, "q")


def test_examples_and_pairs_have_their_images_in_any_turn():
    turns = ["<image>q", "the tag <image>", "r<image>", "s"]
    llava = [{"from": ("human", "gpt")[number % 2], "value": turn} for number, turn in enumerate(turns)]
    (whole,) = samples([{"conversations": llava, "image": BOTH}])
    assert whole.replies[0][::2] == [user(FIRST, "q"), user("r", SECOND)]
    assert whole.replies[0][1]["content"] == "the tag <image>"

    answered = [{"role": "assistant", "content": "a"}]
    (example,) = samples([{"prompt": "q", "completion": "a", "image": png(0)}])
    assert example.messages(example.replies[0]) == [user(FIRST, "q"), *answered]
    asked = [{"role": "user", "content": "q"}]
    for row in (
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"chosen": asked + answered, "rejected": [*asked, {"role": "assistant", "content": "b"}]},
    ):
        (pair,) = samples([row | {"images": [png(0)]}], pairs=True)
        assert pair.messages(pair.replies[0]) == [user(FIRST, "q"), *answered]
    with pytest.raises(InputError, match="plain text cannot hold images"):
        samples([{"text": "q", "image": png(0)}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": [png(0)]}, "images is 1, but its messages have places for 2"),
        ({"prompt": "<image>", "images": BOTH}, "images is 2, but its messages have places for 1"),
        ({"prompt": "<image>", "image": None}, "images is 0, but its messages have places for 1"),
        ({"prompt": [user(OPEN)]}, "images is 0, but its messages have places for 1"),
        ({"prompt": [user(FIRST)], "image": png(1)}, "images is 1, but its messages have places for 0"),
        ({"prompt": [user(OPEN | {"index": 1}, OPEN | {"index": 0})], "images": BOTH}, "`index`"),
        ({"image": png(0), "images": [png(1)]}, "Set data.image_key to one"),
        ({"image": "https://example.invalid/a.png"}, "nothing is fetched"),
        ({"prompt": [user({"type": "image", "url": "http://example.invalid/a"})]}, "nothing is fetched"),
        ({"image": "data:image/png;base64,??"}, "damaged data URL"),
        ({"image": "cat.png"}, r"'image' \(cat.png\) cannot be read: No such file"),
        ({"image": "a\0.png"}, "cannot be read"),
        ({"image": "."}, "is not a file"),
        ({"image": 7}, "is 7. Give a path"),
        ({"img": pil_image()}, "Set data.image_key=img"),
        ({"img": [png(0)]}, "Set data.image_key=img"),
        ({"image_path": "cat.JPG"}, "Set data.image_key=image_path"),
        ({"image": png(0), "image_2": png(1)}, "Set data.image_key=image_2"),
        ({"speech": {"bytes": b"RIFF", "path": "a.wav"}}, "'speech' holds images or other media"),
        ({"videos": ["a.mp4"]}, "only text and images"),
        ({"prompt": [user({"type": "input_audio", "text": ""})]}, "only text and images"),
        ({"prompt": [{"role": "user", "content": "q", "images": ["a.png"]}]}, "'images' beside its content"),
        ({"prompt": [user(FIRST) | {"role": "assistant"}, user("q")]}, "no model writes"),
    ],
)
def test_images_are_used_or_refused(row, message):
    with pytest.raises(InputError, match=rf"dataset\[0\]: .*{message}"):
        load([{"prompt": "q"} | row])


def test_image_key_chooses_what_the_model_sees():
    row = {"prompt": "q", "img": png(0), "target": png(1)}
    assert load([row], image_key="img")[0].prompt == [user(FIRST, "q")]
    assert load_problems(load_config({}, ["data.image_key=none"]), [row])[0].prompt == "q"
    assert load([{"prompt": "an <image> tag"}])[0].prompt == "an <image> tag"
    assert buffer.TaskFormatter({"format": {"image_key": "img"}}).format(row).prompt == [user(FIRST, "q")]
    with pytest.raises(InputError, match="Did you mean 'img'"):
        load([row], image_key="imgs")


def saved(picture, kind="PNG", **options):
    file = BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


GREYS = np.repeat(np.repeat([[0, 255, 255], [128, 64, 255]], 8, 0), 8, 1).astype(np.uint8)
CLEAN = PIL.Image.fromarray(GREYS).convert("RGB")
ON_ITS_SIDE = CLEAN.transpose(PIL.Image.Transpose.ROTATE_90)
BLACK_WHERE_CLEAR = np.where(GREYS == 255, 0, GREYS).astype(np.uint8)
ALPHA = np.where(GREYS == 255, 0, 255).astype(np.uint8)
SAVED = {
    **{f"turned {kind}": saved(ON_ITS_SIDE, kind, **turned(6)) for kind in ("PNG", "TIFF")},
    "turned JPEG": saved(ON_ITS_SIDE, "JPEG", quality=100, **turned(6)),
    "turned WebP": saved(ON_ITS_SIDE, "WEBP", lossless=True, **turned(6)),
    "alpha": saved(PIL.Image.fromarray(np.dstack([BLACK_WHERE_CLEAR] * 3 + [ALPHA]))),
    "grey alpha": saved(PIL.Image.fromarray(np.dstack([BLACK_WHERE_CLEAR, ALPHA]))),
    "clear colour": saved(PIL.Image.fromarray(np.where(GREYS == 255, 9, GREYS).astype(np.uint8)), transparency=9),
    "palette": saved(CLEAN.quantize(8)),
    "GIF": saved(CLEAN.quantize(8), "GIF"),
    "grey": saved(CLEAN.convert("L")),
    **{f"16-bit {kind}": saved(PIL.Image.fromarray(GREYS.astype(np.uint16) * 257), kind) for kind in ("PNG", "TIFF")},
    "CMYK": saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    "BMP": saved(CLEAN, "BMP"),
    "with a trailer": saved(CLEAN, "JPEG", quality=100) + b"more",
}


@pytest.mark.parametrize("way", SAVED)
def test_an_image_as_people_save_it_has_the_clean_pixels(way):
    opened = PIL.Image.open(BytesIO(SAVED[way]))
    for found in (Image.of(SAVED[way]), Image.of_pil(opened)):
        assert found.size == found.open().size == (24, 16)
        assert np.abs(np.asarray(found.open(), int) - np.asarray(CLEAN)).max() <= 1


def with_header_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png()[24:29]
    return png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]


UNUSABLE = {
    **{
        f"cut {kind}": (saved(pil_image(size=(64, 64)), kind)[:-200], "is damaged|is no image")
        for kind in ("PNG", "JPEG", "WEBP", "BMP")
    },
    **{
        f"animated {kind}": (saved(CLEAN, kind, save_all=True, append_images=[pil_image()]), "several frames")
        for kind in ("GIF", "PNG", "WEBP", "TIFF")
    },
    "a web page": (b"<html>404</html>", "is no image"),
    "empty": (b"", "is no image"),
    "floats": (saved(CLEAN.convert("F"), "TIFF"), "32-bit"),
    "large": (with_header_size(8001, 8000), "more than 64 million pixels"),
    "huge": (with_header_size(100_000, 100_000), "more than 64 million pixels"),
}


@pytest.mark.parametrize("way", UNUSABLE)
def test_an_unusable_file_is_named_with_its_row_before_training(way):
    data, cause = UNUSABLE[way]
    Path("a.png").write_bytes(data)
    problems = load(tiny.write_jsonl("rows.jsonl", [{"prompt": "p"}, {"prompt": "q", "image": "a.png"}]))
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2: .*a.png.*({cause})"):
        fingerprint(problems)


def test_files_are_not_read_to_be_loaded_nor_trusted_afterwards(folder, monkeypatch):
    path = folder / "pictures/c.png"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", None)
        (found,) = images_in(load([{"prompt": "q", "image": str(path)}])[0].prompt)
    assert found == SECOND
    sent = pickle.dumps(found)
    path.write_bytes(png(2))
    with pytest.raises(InputError, match="has changed since"):
        found.open()
    assert pickle.loads(sent) is SECOND
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(InputError, match="more than 64 MiB"):
        load([{"prompt": "q", "image": str(path)}])


def test_the_same_question_about_another_picture_is_another_problem(folder):
    rows = [{"prompt": question, "image": png(seed)} for question in "qr" for seed in (0, 1)]
    problems = load(rows)
    assert len({fingerprint([problem]) for problem in problems}) == 4
    held_out = load([{"prompt": "q", "image": "set/pictures/c.png"}])
    assert fingerprint(held_out) == fingerprint(problems[1:2])
    assert [problem.index for problem in without(problems, [HeldOut(held_out)])] == [0, 2, 3]
    assert [problem.index for problem in without(problems[:2], [HeldOut(held_out)])] == [0]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("data_juicer"), reason="needs Data-Juicer")
def test_deduplication_keeps_a_question_for_each_picture():
    data = load_config({"data": {"pipeline": {"operators": [{"name": "document_deduplicator"}]}}}).data
    _, rows = curated_rows(data, [{"prompt": "q", "image": png(seed)} for seed in (0, 1, 0)])
    assert [row["image"] for _, row in rows] == [FIRST, SECOND]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_gets_pil_images_and_the_rows_own_form(workers):
    def reward(prompts, completions, image, **kwargs):
        shown = [prompt if isinstance(prompt, str) else prompt[0]["content"][0]["image"].size for prompt in prompts]
        replies = [type(completion).__name__ for completion in completions]
        return [
            {"score": 1, "seen": (*seen, picture.tobytes())}
            for *seen, picture in zip(shown, replies, image, strict=True)
        ]

    problems = load([{"prompt": "q", "image": png(0)}, {"prompt": [user(OPEN)], "image": png(1)}])
    cfg = load_config({"reward_workers": workers})
    pool = Workers(1)
    try:
        episodes = [[Experience([1, 7], [0, 1], problem=problem)] for problem in problems]
        scores = Caller(cfg, Function(cfg, reward, {}, {}), pool).score(episodes, 0)
    finally:
        pool.close()
    assert [score.info["seen"] for score in scores] == [
        ("q", "str", pil_image(0).tobytes()),
        ((24, 16), "list", pil_image(1).tobytes()),
    ]


def test_observations_and_messages_may_hold_images():
    frame = pil_image(0)
    content = as_content(["see", frame], "here")
    frame.paste(0, (0, 0, 9, 9))
    assert np.array_equal(content[1]["image"].open(), pil_image(0))
    assert checked_messages([{"role": "tool", "content": [pil_image(0)]}], "here")[0]["content"] == content[1:]
    assert as_content([1, 2], "here") is None
    with pytest.raises(InputError, match="here: an image part has no image"):
        checked_messages([user(OPEN)], "here")

    env = InWords(gymnasium.make("FrozenLake-v1", is_slippery=False), describe=pil_image)
    opening, info = env.reset(seed=0)
    assert "Reply with one of" in opening[0]["text"] and opening[1:] == content[1:]
    assert env.step("left")[-1]["env_state_hash"] == info["env_state_hash"]
    assert env.step("right")[-1]["env_state_hash"] != info["env_state_hash"]


@pytest.mark.parametrize(
    "cells",
    [
        {"media": {"front": pil_image(0)}},
        {"views": [None, pil_image(0)]},
        {"image_url": "https://example.invalid/pictures/3"},
        {"photo": "https://example.invalid/3.jpg?width=90"},
    ],
)
def test_nested_images_and_their_urls_are_not_ignored(cells):
    with pytest.raises(InputError, match="the model would not see"):
        load([{"prompt": "q", **cells}])


def test_a_numbered_column_of_further_images_is_not_ignored(folder):
    row = {"prompt": "q", "image": "set/pictures/c.png"}
    assert load([row | {"file_name": "c.png"}])
    with pytest.raises(InputError, match="'image_2' holds images"):
        load([row | {"image_2": "set/pictures/c.png"}])
