"""Every kind of input gives the same problems, or says where and why it cannot."""

import csv
import datetime
import gzip
import io
import itertools
import json
from pathlib import Path

import pandas
import pytest
import tiny
from datasets import Dataset, DatasetDict, Features, Json, List, Value
from hypothesis import given
from hypothesis import strategies as st

from ding_llm import InputError, buffer
from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import load_problems
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy

ROWS = [
    {"question": 'Caf\u00e9, "large"; 2 \u20ac?', "answer": "007", "the_level": "2020-01-01"},
    {"question": "two\n\nlines", "answer": "NA", "the_level": ""},
    {"question": " spaced ", "answer": "1.50", "the_level": "1e3"},
]


def table(delimiter=",", rows=ROWS, header=None, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header or rows[0], *map(dict.values, rows)]
    )
    return text.getvalue()


def load(name, content, *settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_problems(load_config({"data.path": name}, settings))


def assert_clean(problems, rows=ROWS):
    assert [(problem.prompt, problem.answer, problem.row) for problem in problems] == [
        (row["question"], row["answer"], row) for row in rows
    ]


CSV, LINES = table(), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV,
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": table("\t").encode("utf-16"),
    "semicolons.csv": table(";").replace("\n", "\r\n"),
    "totals.csv": CSV + "Total,8.5,\n",
    "mac.csv": CSV.replace("\n", "\r"),
    "pipes.csv": table("|"),
    "declared.csv": "sep=;\n" + table(";"),
    "header.CSV": table(header=[" Question ", "ANSWER", "The  Level"]),
    "title.csv": "Quiz; spring, 2026\n\n" + CSV,
    "padded_title.csv": "Question;set 1;\nSaved;today;by me\n;;\n" + table(";"),
    "blank.csv": "\n" + table(rows=ROWS[:1]) + ",,\n \n\n" + table(rows=ROWS[1:]).partition("\n")[2] + ",,\n",
    "trailing.csv": table(rows=[row | {"": "", " ": ""} for row in ROWS]),
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "plain.tsv": table("\t"),
    "commas.tsv": CSV,
    "table.txt": table("\t"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": pandas.DataFrame(ROWS).to_json(),
}


@pytest.mark.parametrize("name", SAVED)
def test_file_as_people_save_it_gives_the_same_problems(name):
    assert_clean(load(name, SAVED[name]))


@given(
    st.lists(st.text('ab ,;\t|"\n\u00e9', min_size=1).filter(str.strip), min_size=2, max_size=8),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table(tmp_path_factory, texts, delimiter):
    rows = [{"question": first, "answer": second} for first, second in itertools.pairwise(texts)]
    try:
        assert_clean(load(str(tmp_path_factory.getbasetemp() / "any.csv"), table(delimiter, rows)), rows)
    except InputError as error:
        assert "stray quote" in str(error) and delimiter == "\t" and any("\n" in text for text in texts)


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.csv", 'question, answer\n"a, b", 4\n', [], ("a, b", "4")),
        ("a.tsv", 'question\tanswer\n"Hi" she said\t5"\n', [], ('"Hi" she said', '5"')),
        ("a.csv", ",question,answer\n0,a,4\n", [], ("a", "4")),
        ("a.csv", "prompt,kind,format\nWhat is it?,question,text\n", [], ("What is it?", None)),
        (
            "a.csv",
            "prompt\n\u00ab\u00a0caf\u00e9\u00a0\u00bb\n".encode("cp1252"),
            ["data.encoding=cp1252"],
            ("\u00ab\u00a0caf\u00e9\u00a0\u00bb", None),
        ),
        ("a.csv", "My list\nprompt\na\n", [], ("a", None)),
        ("a.csv", "Titel\nFrage;Antwort\na;1,5\n", ["data.prompt_key=Frage", "data.answer_key=antwort"], ("a", "1,5")),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}]\"\n", [], ([{"role": "user", "content": "a"}], None)),
        (
            "a.json",
            '{"prompt": [{"role": "user", "content": "a"}], "answer": 1}',
            [],
            ([{"role": "user", "content": "a"}], 1),
        ),
        ("a.jsonl", '{"prompt": "a", "meta": {"gold": 2}}', ["data.answer_key=meta.gold"], ("a", 2)),
    ],
)
def test_other_layouts(name, content, settings, expected):
    assert [(problem.prompt, problem.answer) for problem in load(name, content, *settings)] == [expected]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,answer\na,1\nb, c,2\n", "a.csv, line 3: 3 cells, but the header has 2"),
        ("a.csv", 'question,answer\n"a\nb",1\nTotal: 1 row\n', "a.csv, line 4: 1 cells"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3: a quote is not closed"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "line 1: the header has 'answer' 2 times"),
        ("a.csv", "question,answer\n,1\n", "line 2: 'question' is ''"),
        ("a.csv", "What is one and one?\nAnd two?\n", "Set data.prompt_key"),
        ("a.csv", "question,answer\n", "no rows"),
        (
            "a.csv",
            "question\n\u043f\u0440\u0438\u0432\u0435\u0442\n".encode("cp1251"),
            "line 2: this is not UTF-8 text.*data.encoding",
        ),
        ("a.csv", "question\n\u00e9\n".encode() + b"\xe9\n", "line 3: this is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x14\x00\x06\x00", "NUL bytes"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": ""}]', "a.json, row 2: 'prompt' is ''"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3: not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n', "line 3: not valid JSON"),
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists"),
        ("a.jsonl", '{"prompt": "a", "video": "cat.mp4"}', "line 1: 'video' holds media"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}', "only text and images"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: the row is nested over 64"),
        ("a.json", "[" * 100_000, "nested over 64"),
        ("a.jsonl", '\n{"prompt": "' + "a" * 10_000_001 + '"}', "line 2: the row has over 10,000,000"),
        ("a.csv", 'prompt\n"' + ("a" * 99 + "\n") * 100_001, "line 2: the row has over 10,000,000"),
        ("a.parquet", "question", "Cannot read a.parquet as parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Name a whole"),
        ("a.csv", "Question,set 1\nquestion,answer\na,1\n", "line 1 and line 2 could each be the header"),
        ("a.tsv", 'question\tanswer\n"a ""b"""\t1\n"c" d\t2\n', "line 3: a quote"),
        ("a.xls", "", "Save it as JSONL"),
    ],
    ids=range(25),
)
def test_ambiguous_or_damaged_file_names_the_place_and_the_cause(name, content, words):
    with pytest.raises(InputError, match=words):
        load(name, content)


def test_parquet_and_objects_in_memory():
    dataset = Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    splits = DatasetDict(train=dataset, test=dataset.select([0]))
    splits.save_to_disk("saved")
    for source in (
        "a.parquet",
        "saved",
        dataset,
        dataset.with_format("numpy"),
        splits,
        dataset.to_iterable_dataset(),
        ROWS,
        pandas.DataFrame(ROWS),
    ):
        assert_clean(load_problems({}, source))
    assert_clean(load_problems({}, dataset.select([2, 0])), [ROWS[2], ROWS[0]])
    assert (
        load_problems({}, Dataset.from_list([{"prompt": "a", "day": datetime.date(2020, 1, 2)}]))[0].row["day"]
        == "2020-01-02"
    )


@pytest.mark.parametrize("card", [False, True])
def test_folder_with_splits_and_subsets(card):
    for subset, rows in (("main", ROWS), ("other", ROWS[:1])):
        Path("set", subset).mkdir(parents=True)
        for name, part in (("train-0", rows[:2]), ("train-1", rows[2:] or rows), ("test", rows[-1:])):
            Path("set", subset, f"{name}.csv").write_text(table(";", part), encoding="utf-8")
    if card:
        files = [
            {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}*"} for s in ("train", "test")]}
            for name in ("main", "other")
        ]
        Path("set/README.md").write_text(f"---\nconfigs: {json.dumps(files)}\n---\n")

    def problems(*settings):
        return load_problems(load_config({"data.path": "set", "data.subset": "main"}, settings))

    assert_clean(problems())
    assert_clean(problems("data.split=test"), ROWS[2:])
    assert_clean(problems("data.split=train[1:]"), ROWS[1:])
    assert problems()[2].where.endswith("train-1.csv, line 2")
    for setting, words in (("data.split=tset", "Did you mean 'test'"), ("data.subset=nothing", "nothing")):
        with pytest.raises(InputError, match=words):
            problems(setting)


def test_one_file_can_be_sliced_but_has_no_other_split(make_cfg):
    assert_clean(load("a.csv", CSV, "data.split=[:-1]"), ROWS[:2])
    with pytest.raises(InputError, match="one file, and has no split 'test'"):
        load("a.csv", CSV, "data.split=test")
    cfg = make_cfg(f"data.path={tiny.write_jsonl('a.jsonl', tiny.rows())}", "eval.split=[-2:]")
    ctx = OnlineRLContext()
    mw.interaction_evaluator(cfg, LLMPolicy(cfg))(ctx)
    assert [reply.problem.prompt for reply in ctx.eval_output["greedy"]] == [row["prompt"] for row in tiny.rows()[-2:]]


def test_one_saved_table_is_not_its_own_test_split():
    Dataset.from_list(ROWS).save_to_disk("saved")
    with pytest.raises(InputError, match="no split 'test'"):
        load_problems({"data": {"path": "saved", "split": "test"}})


def test_json_cells_of_arrow_and_arrays_of_pandas_come_as_they_were():
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "meta": {"inner": inner}, "system": system}
        for inner, system in (({"x": 1}, "s"), ({"y": [2]}, None))
    ]
    typed = Dataset.from_list(
        rows, features=Features(prompt=List(Json()), meta={"inner": Json()}, system=Value("string"))
    )
    typed.to_parquet("typed.parquet")
    Dataset.from_list(rows).remove_columns("meta").to_parquet("plain.parquet")
    for source in (typed, "typed.parquet"):
        assert [problem.row for problem in load_problems({}, source)] == rows
    problems = load_problems({}, pandas.read_parquet("plain.parquet"))
    assert [(problem.prompt, problem.system_prompt) for problem in problems] == [
        (row["prompt"], row["system"]) for row in rows
    ]


def test_verl_layout():
    row = {"data_source": "gsm8k", "prompt": [{"role": "user", "content": "a"}], "ability": "math", "images": None}
    Dataset.from_list(
        [row | {"reward_model": {"style": "rule", "ground_truth": "072"}, "extra_info": None}]
    ).to_parquet("a.parquet")
    (problem,) = load_problems({}, "a.parquet")
    assert (problem.prompt, problem.answer, problem.row["data_source"]) == (row["prompt"], "072", "gsm8k")


def test_null_keys_of_arrow_never_reach_the_prompt():
    def row(argument, **message):
        tool = {
            "type": "function",
            "function": {"name": "f", "parameters": {"properties": {argument: {"type": "string"}}}},
        }
        return {"prompt": [{"role": "user", "content": "a", **message}], "tools": [tool]}

    rows = [row("city"), row("number", name="me")]
    Dataset.from_list(rows).to_parquet("a.parquet")
    Dataset.from_list(rows).to_json("a.jsonl")
    assert "null" in Path("a.jsonl").read_text()
    encoder = PromptEncoder(
        tiny.make_tokenizer("{{ tools | tojson }}{{ messages[0] | dictsort }}"), load_config().data, None
    )
    texts = [
        [encoder.render(problem.prompt, problem) for problem in load_problems({}, source)]
        for source in (rows, "a.parquet", "a.jsonl", Dataset.from_list(rows))
    ]
    assert all(text == texts[0] for text in texts) and "null" not in str(texts) and "None" not in str(texts)


# Readers and formatters


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[0, 1], [2, 3]]),
        ({"total_epochs": 2, "index": 3}, [[3, 4], [0, 1], [2, 3]]),
        ({"total_steps": 3}, [[0, 1], [2, 3], [4, 0]]),
        ({"is_eval": True, "total_epochs": 9}, [[0, 1], [2, 3], [4]]),
    ],
)
def test_task_file_reader(settings, expected):
    config = buffer.TasksetConfig(path=tiny.write_jsonl("a.jsonl", tiny.rows(5)), batch_size=2, **settings)
    reader, restored = buffer.get_buffer_reader(config), buffer.get_buffer_reader(config.to_storage_config())
    first = reader.read()
    assert len(reader) == 5 and [problem.answer for problem in reader.read_with_indices([4, 0])] == [4, 0]
    restored.load_state_dict(reader.state_dict())
    assert [[problem.index for problem in batch] for batch in (first, *restored)] == expected


def test_settings_of_a_task_formatter_reach_the_loop(make_cfg):
    settings = {
        "prompt_key": "q",
        "response_key": "a",
        "reward_fn_key": "judge",
        "system_prompt": "h",
        "reply_prefix": "=",
    }
    config = buffer.TasksetConfig(
        format=settings, repeat_times=3, rollout_args={"max_new_tokens": 1}, default_reward_fn_type="tiny:share_of_a"
    )
    formatter, cfg = buffer.TaskFormatter(config), make_cfg()
    ctx = OnlineRLContext(
        problems=[formatter.format({"q": "b", "a": 99, "judge": judge}) for judge in ("numeric", None)]
    )
    mw.rollout_collector(cfg, LLMPolicy(cfg))(ctx)
    assert {"".join(tiny.VOCAB[token] for token in row.tokens[:-1]) for row in ctx.trajectories} == {
        "<s><system>h</s><user>b</s><assistant>="
    }
    assert [problem.settings["reward_fn"] for problem in ctx.problems] == ["numeric", "tiny:share_of_a"] and len(
        ctx.trajectories
    ) == 6
    with pytest.raises(InputError, match="Unknown reward in the sample"):
        formatter.format({"q": "b", "a": 1, "judge": "os:system"})
    with pytest.raises(InputError, match="Only text"):
        buffer.TaskFormatter({"format": {"video_key": "clip"}}).format({"prompt": "a"})


@pytest.mark.parametrize(("concatenated", "trained"), [(False, "d</s>"), (True, "b</s>d</s>")])
def test_sft_formatter(concatenated, trained):
    tiny.make_tokenizer(template=None).save_pretrained("tokenizer")
    settings = buffer.FormatConfig(
        messages_key="talk", enable_concatenated_multi_turn=concatenated, chat_template=tiny.TEMPLATE
    )
    talk = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    experience = buffer.SFTFormatter("tokenizer", settings).format({"talk": json.dumps(talk)})
    assert (
        "".join(tiny.VOCAB[token] for token in experience.completion_ids) == trained
        and experience.info["messages"] == talk
    )
    with pytest.raises(ValueError, match="refuses this row"):
        buffer.SFTFormatter("tokenizer", settings).format({"talk": talk, "tools": "{oops"})


def test_pairs_come_as_adjacent_rows(model_dir):
    Path("a.csv").write_text("prompt,good,bad,role\na,1,2,h\nb,3,4,\nc,5,6,\n")
    settings = {
        "prompt_type": "plaintext",
        "chosen_key": "good",
        "rejected_key": "bad",
        "system_prompt_key": "role",
        "system_prompt": "g",
    }
    reader = buffer.get_buffer_reader(
        {"path": "a.csv", "schema_type": "dpo", "tokenizer_path": model_dir(), "format": settings, "batch_size": 2}
    )
    (batch,) = reader
    assert [tiny.VOCAB[row.tokens[2]] + tiny.VOCAB[row.tokens[-2]] for row in batch] == ["h1", "h2", "g3", "g4"]
