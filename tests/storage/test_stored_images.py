"""Every store carries images, holds each once, and gives them back without the files that they came from."""

import base64
import json
import re
import shutil
import sqlite3
from io import BytesIO
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tiny
from sqlalchemy.orm import Session
from tiny_vision import image, png

from ding_llm import InputError, buffer
from ding_llm import middleware as mw
from ding_llm.buffer import StoredRollouts
from ding_llm.buffer.stores.sql import table_items
from ding_llm.buffer.stores.sql_engine import init_engine
from ding_llm.buffer.stores.store import as_items
from ding_llm.config import load_config
from ding_llm.data import Experience, load_problems
from ding_llm.data.episodes import joined
from ding_llm.data.images import ImageSpan
from ding_llm.data.records import from_bytes, to_bytes
from ding_llm.display import rollouts_html
from ding_llm.distributed.channels.experiences import Experiences
from ding_llm.framework import OnlineRLContext, task
from ding_llm.runs import Run
from ding_llm.storage import loop_format

FIXTURE = Path(__file__).parents[1] / "fixtures/v2/images"


def episodes():
    """Two groups about one picture on disk, in which each episode also observes a second one."""
    Path("a.png").write_bytes(png(0))
    rows = []
    for problem in load_problems({}, [{"prompt": question, "image": "a.png"} for question in "qr"]):
        observed = {"role": "user", "content": [{"type": "image", "image": image(1)}]}
        messages = [*problem.prompt, {"role": "assistant", "content": "0"}, observed]
        spans = [ImageSpan(problem.row["image"], 1, 5), ImageSpan(image(1), 6, 10)]
        tokens = [1, 30, 30, 30, 30, 7, 30, 30, 30, 30, 8]
        fields = {"problem": problem, "messages": messages, "images": spans, "reward": 1.0, "group": problem.index}
        kept = {"kept_counts": [0] * 10 + [2], "kept_ids": [9, 8]}
        rows += [Experience(tokens, np.isin(tokens, [7, 8]), episode=number, **fields, **kept) for number in range(3)]
    return rows


def assert_whole(rows):
    Path("a.png").unlink(missing_ok=True)
    assert len(rows) == 6
    for row in rows:
        assert row.images == [(image(0), 1, 5), (image(1), 6, 10)]
        assert [span.image.data for span in row.images] == [png(0), png(1)]
        assert row.prompt[0]["content"][0]["image"].data == png(0)
        assert row.messages[2]["content"][0]["image"].data == png(1)
        assert row.kept_ids.tolist() == [9, 8]


def copies_in(path):
    files = [file for file in [Path(path), *Path(path).rglob("*")] if file.is_file()]
    return [sum(file.read_bytes().count(png(seed)[60:120]) for file in files) for seed in (0, 1)]


def stored_rows(source):
    return [row for group in StoredRollouts(str(source)) for row in group]


def log(rows):
    mw.ding_init({"out": "run"})
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: setattr(ctx, "rollouts", rows))
        task.use(mw.jsonl_logger())
        task.run(max_step=1)


def write_to(path, storage_type, rows):
    writer = buffer.get_buffer_writer(
        {"name": "experiences", "storage_type": storage_type, "path": path, "schema_type": "experience"}
    )
    writer.write(rows[:3])
    writer.write(rows[3:])


def test_a_run_folder_can_be_trained_from_after_it_has_moved():
    log(episodes())
    Path("run").rename("moved")
    assert copies_in("moved") == [1, 1]
    line = tiny.read_jsonl("moved/rollouts.jsonl")[0]
    assert line["images"][0] == {"image": {"$image": f"images/{image(0).digest}.png"}, "start": 1, "stop": 5}
    assert_whole(stored_rows("moved"))

    Path(f"moved/images/{image(0).digest}.png").write_bytes(png(5))
    with pytest.raises(InputError, match="has changed"):
        stored_rows("moved")[0].images[0].image.open()
    shutil.rmtree("moved/images")
    with pytest.raises(InputError, match=r"a stored image .* cannot be read"):
        stored_rows("moved")
    Path("moved/rollouts.jsonl").write_text(re.sub(r"images/\w+", "../a", json.dumps(line)))
    with pytest.raises(InputError, match="no reference to a stored one"):
        stored_rows("moved")


def test_a_file_store():
    write_to("store/rollouts.jsonl", "file", episodes())
    assert copies_in("store") == [1, 1]
    rows = stored_rows("store/rollouts.jsonl")
    assert_whole(rows)
    assert rows[0].problem.row["image"] == image(0) and rows[0].problem.text_prompt == "q"


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_a_table(database, request):
    url = "sqlite:///buffer.db" if database == "sqlite" else request.getfixturevalue("postgres_url")
    name = "with_images"
    writer = buffer.get_buffer_writer({"name": name, "storage_type": "sql", "path": url, "schema_type": "experience"})
    rows = episodes()
    writer.write(rows[:3])
    writer.write(rows[3:])
    assert_whole([row for group in StoredRollouts(url, name) for row in group])
    engine, model = init_engine(url, name, "experience")
    with Session(engine) as session:
        assert_whole([row.to_experience() for row in session.query(model)])
        assert all(len(row.experience_bytes) < len(png(0)) + 600 for row in session.query(model))
        assert session.query(model.metadata.tables[f"{name}_images"]).count() == 2
    engine.dispose()


def test_tables_and_files_of_problems():
    Path("set").mkdir()
    Path("set/a.png").write_bytes(png(0))
    source = tiny.write_jsonl("set/rows.jsonl", [{"prompt": question, "img": "a.png"} for question in "qr"])
    config = {"name": "tasks", "storage_type": "sql", "path": "sqlite:///tasks.db", "format": {"image_key": "img"}}
    table = buffer.SQLTaskStorage.load_from_dataset(source, config)
    buffer.TaskPipeline({"data": {"path": source, "image_key": "img"}, "out": "curated"}).process()
    shutil.rmtree("set")
    assert copies_in("curated") == [1, 0]
    for problems in (table.read(2), load_problems({"data": {"image_key": "img"}}, "curated/tasks/output.jsonl")):
        assert [problem.prompt[0]["content"][0]["image"].data for problem in problems] == [png(0)] * 2
    assert [row["img"] for _, row in table_items("sqlite:///tasks.db", "tasks", None)[1]] == [image(0)] * 2


@pytest.mark.parametrize("replay", [False, True])
def test_a_checkpoint_of_a_buffer(replay):
    cfg = load_config({"buffer": {"replay": {"enable": replay}}})
    store, resumed = mw.experience_buffer(cfg), mw.experience_buffer(cfg)
    store.push_all(as_items(episodes()))
    Path("saved").mkdir()
    loop_format.Encoded(store.state_dict()).write(Path("saved"))
    assert copies_in("saved") == [1, 1]
    resumed.load_state_dict(loop_format.read(Path("saved")))
    assert_whole([row for item in resumed.sample(2) for row in item.data])


def test_a_blob_and_a_message_hold_their_own_images():
    blob = to_bytes(episodes())
    assert blob.count(png(0)) == blob.count(png(1)) == 1
    message = Experiences({"rollouts": episodes()}, [], {}).to_bytes()
    assert message.count(png(1)) == message.count(png(0)) == 1
    assert_whole(from_bytes(blob))
    rows = Experiences.from_bytes(message).data["rollouts"]
    assert_whole(rows)
    assert rows[0].images[0].image is rows[5].images[0].image


@pytest.mark.parametrize("form", ["run", "store", "table", "checkpoint"])
def test_what_this_format_stored_still_opens(form):
    shutil.copytree(FIXTURE, "stored")
    if form == "table":
        sqlite3.connect("stored/buffer.db").executescript(Path("stored/buffer.sql").read_text())
    sources = {"run": "stored", "store": "stored/store.jsonl", "table": "sqlite:///stored/buffer.db"}
    assert_whole(loop_format.read(Path("stored")) if form == "checkpoint" else stored_rows(sources[form]))


def test_an_image_lies_whole_among_the_given_tokens():
    row = episodes()[0]
    assert [span[1:] for span in joined([row, row]).images] == [(1, 5), (6, 10), (12, 16), (17, 21)]
    for start, stop in [(1, 4), (0, 3)]:
        with pytest.raises(ValueError, match="whole, in order, and no action"):
            Experience([1, 30, 7], [0, 0, 1], images=[ImageSpan(image(0), start, stop)])


def test_viewers_show_the_images_and_fold_their_tokens():
    rows = episodes()[:3]
    log(rows)
    for html in (rollouts_html(rows), Run("run").rollouts()._repr_html_()):
        shown = [PIL.Image.open(BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)"', html)]
        errors = [np.abs(np.asarray(picture, int) - np.asarray(image(0).open())).mean() for picture in shown]
        assert [error < 30 for error in errors] == [True, False, False, False]
        assert html.count("[image, 4 tokens]") == 6 and "id 30" not in html and "id 7" in html
    shutil.rmtree("run/images")
    Path("run").rename("other")
    assert "an image that cannot be read" in Run("other").rollouts()._repr_html_()
