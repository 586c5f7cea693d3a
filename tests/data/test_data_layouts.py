"""Files and layouts as the field has them are read as they are meant, or refused with the cause."""

import datetime
import json
from pathlib import Path

import openpyxl
import pytest
import tiny
from datasets import Dataset
from datasets.arrow_reader import ReadInstruction

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import load_problems
from ding_llm.data.layouts import read_examples, read_pairs
from ding_llm.data.readers import read_rows


def load(path, *settings):
    return [(problem.prompt, problem.answer) for problem in load_problems(load_config({"data.path": path}, settings))]


def load_csv(text, *settings, encoding="utf-8"):
    Path("a.csv").write_text(text, encoding=encoding)
    return load("a.csv", *settings)


def conversations(read, rows, *settings):
    samples = read(load_config({}, settings).data, *read_rows(rows))
    return [[(turn["role"], turn["content"]) for turn in sample.messages(sample.replies[0])] for sample in samples]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zażółć", "cp1250"),
        ("Kaç ağaç?", "cp1254"),
        ("Kolik je tři?", "iso8859-2"),
        ("Да", "cp1251"),
        ("几", "gbk"),
        ("café", "cp1252"),
        ("abc", "utf-16-le"),
    ],
)
def test_other_encodings_must_be_named(text, encoding):
    with pytest.raises(InputError, match=r"a\.csv, line \d: this is not UTF-8.*data\.encoding"):
        load_csv(f"prompt\n{text}\n", encoding=encoding)
    assert load("a.csv", f"data.encoding={encoding}") == [(text, None)]


def test_byte_order_mark_wins_and_an_unknown_encoding_is_refused():
    assert load_csv("prompt\ncafé\n", "data.encoding=cp1251", encoding="utf-8-sig") == [("café", None)]
    for name in ("western", "hex"):
        with pytest.raises(InputError, match=f"data.encoding={name} is no encoding"):
            load_csv("prompt\na\n", f"data.encoding={name}")


ALPACA = [
    {"instruction": "Sort.", "input": "b a", "output": "a b"},
    {"instruction": "Greet.", "input": "", "output": "Hi"},
]


@pytest.mark.parametrize("settings", [[], ["data.prompt_key=instruction"], ["data.prompt_key=input"]])
def test_alpaca_prompt_has_the_instruction_and_the_input(settings):
    expected = [("Sort.\n\nb a", "a b"), ("Greet.", "Hi")]
    assert load(tiny.write_jsonl("a.jsonl", ALPACA), *settings) == expected
    turns = [[("user", prompt), ("assistant", reply)] for prompt, reply in expected]
    assert conversations(read_examples, ALPACA, *settings) == turns
    pairs = [row | {"chosen": row["output"], "rejected": "No"} for row in ALPACA]
    assert conversations(read_pairs, pairs, *settings) == turns


def test_relatives_of_alpaca():
    dolly = {"instruction": "Who?", "context": "Ann ran.", "response": "Ann"}
    assert conversations(read_examples, [dolly]) == [[("user", "Who?\n\nAnn ran."), ("assistant", "Ann")]]
    (turns,) = conversations(read_examples, [ALPACA[1] | {"history": [["a", "b"]]}])
    assert turns == [("user", "a"), ("assistant", "b"), ("user", "Greet."), ("assistant", "Hi")]
    keys = "data.prompt_key=input", "data.system_prompt_key=instruction"
    assert load(tiny.write_jsonl("a.jsonl", ALPACA[:1]), *keys)[0][0] == "b a"


def test_sharegpt():
    talk = [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
    expected = [[("system", "s"), ("user", "q"), ("assistant", "r")]]
    assert conversations(read_examples, [{"conversations": talk}]) == expected
    pair = {"conversations": talk[:2], "chosen": talk[2], "rejected": {"from": "gpt", "value": "x"}}
    assert conversations(read_pairs, [pair]) == expected
    Path("a.json").write_text(json.dumps({"conversations": talk[1:2], "answer": 1}))
    assert load("a.json") == [([{"role": "user", "content": "q"}], 1)]
    with pytest.raises(InputError, match="give the answer away"):
        load_problems({}, [{"conversations": talk}])
    with pytest.raises(InputError, match=r"speaker in dataset\[0\].*narrator"):
        load_problems({}, [{"conversations": [{"from": "narrator", "value": "q"}]}])


def test_sharegpt_tool_calls():
    call = {"name": "f", "arguments": {"x": 1}}
    talk = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    assert load_problems({}, [{"conversations": talk}])[0].prompt == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
    ]


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\na,1\nSubtotal,1\nb,2\nGrand Total:,3\n",
        "answer;question\n1;a\n2;b\n3,0;Summe\n",
        "id,question,answer\n1,a,1\n2,b,2\nTOTAL,,3\n",
    ],
)
def test_totals_are_no_problems(text, caplog):
    caplog.set_level("INFO", "ding_llm")
    assert load_csv(text) == [("a", "1"), ("b", "2")]
    assert "holds the table's totals" in caplog.text


@pytest.mark.parametrize(
    "row", ["Total score,7", "TOTAL (3),7", "Overall,7", "Avg,3.5", "Total,7 pts", "Total,=SUM(B2:B3)", "**Sum**,R$ 7"]
)
def test_last_row_that_adds_up_is_skipped(row):
    assert load_csv(f"question,answer\na,3\nb,4\n{row}\n") == [("a", "3"), ("b", "4")]
    assert load_csv("id,question,answer\n1,a,3\n2,b,4\nTotal,2,7\n") == [("a", "3"), ("b", "4")]


@pytest.mark.parametrize("row", ["Total,n/a", "Total,8", "mean,5", "Count,2"])
def test_last_row_in_doubt_is_refused(row):
    with pytest.raises(InputError, match=r"line 4: .* like a row of totals"):
        load_csv(f"question,answer\na,3\nb,4\n{row}\n")


def test_words_for_totals_can_be_prompts():
    rows = [("cat", "1"), ("mean", "2"), ("sum", "3"), ("average", "4"), ("total", "5"), ("Sum of 7 and 8", "15")]
    assert load_csv("prompt,answer\n" + "\n".join(map(",".join, rows))) == rows
    assert load_csv("word\nmean\ncat\ntotal\n") == [("mean", None), ("cat", None), ("total", None)]


def test_stray_quotes_do_not_join_rows():
    with pytest.raises(InputError, match="lines 2 to 3: quotes join"):
        load_csv('question\tanswer\n"Hi she said\t1\nHe is 5"\t2\nok\t3\n')
    assert load_csv('question\tanswer\n"a\nb"\t1\nc\t"if d:\n\te"\n') == [("a\nb", "1"), ("c", "if d:\n\te")]


@pytest.mark.parametrize("column", ["context", "passage", "Body"])
def test_question_comes_with_its_passage(column):
    rows = [{column: "Tom has 3.", "Question": "How many?", "Answer": "3"}]
    path = tiny.write_jsonl("a.jsonl", rows)
    assert load(path) == [("Tom has 3.\n\nHow many?", "3")]
    assert load(path, "data.prompt_key=Question") == [("How many?", "3")]
    assert conversations(read_examples, rows) == [[("user", "Tom has 3.\n\nHow many?"), ("assistant", "3")]]


def test_passage_in_doubt_is_refused():
    for row in ({"question": "q", "context": {"title": "t"}}, {"prompt": "q", "context": "c"}):
        with pytest.raises(InputError, match=r"'context' belongs in the prompt.*data\.prompt_key"):
            load_problems({}, [row])
    assert load_problems({}, [{"prompt": "c, so q", "context": "c"}])[0].prompt == "c, so q"


def test_code_fence_is_no_problem():
    assert load_csv("```csv\nprompt\na\n```\n") == [("a", None)]


@pytest.mark.parametrize("delimiter", ";\t")
def test_semicolons_tell_rewards_of_decimal_commas(delimiter):
    Path("a.csv").write_text(f"prompt{delimiter}answer\na{delimiter}1,250\n")
    (problem,) = load_problems({}, "a.csv")
    assert (problem.answer, problem.decimal_comma) == ("1,250", delimiter == ";")


def test_problems_that_only_mention_a_total_stay():
    assert load_csv("kind,question,answer\nsum,3 4,7\nword,Total,Summe\n") == [("3 4", "7"), ("Total", "Summe")]


@pytest.mark.parametrize(
    ("column", "settings"),
    [*((name, []) for name in ("answer", "Outputs", "gold", "gt")), ("text", ["data.answer_key=text"])],
)
def test_answers_are_never_taken_for_prompts(column, settings):
    with pytest.raises(InputError, match="has no prompts, only the column"):
        load_csv(f"{column}\n4\n", *settings)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return book


def test_sheet_gives_the_text_that_its_cells_show():
    values = [56, 0.1 + 0.2, 1e-7, datetime.datetime(2024, 3, 1), True, "007", 0.25, 7]
    rows = [["Quiz"], [], [None, "Question", "Answer"], *([None, "q", value] for value in values)]
    book = workbook(notes=[["Made in May"]], data=[*rows, [None, "Total", "=SUM(C4:C6)"]])
    book["data"]["C10"].number_format, book["data"]["C11"].number_format = "0%", "000"
    book.save("a.xlsx")
    shown = ["56", "0.3", "0.0000001", "2024-03-01", "TRUE", "007", "25%", "007"]
    assert load("a.xlsx") == [("q", text) for text in shown]


def test_one_of_several_sheets_must_be_named():
    workbook(train=[["prompt"], ["a"]], test=[["prompt"], ["b"]])
    with pytest.raises(InputError, match=r"\['train', 'test'\].*data.subset"):
        load("a.xlsx")
    assert load("a.xlsx", "data.subset=test") == [("b", None)]


@pytest.mark.parametrize(("cell", "cause"), [("=1+1", "a formula with no saved value"), ("#N/A", "the error #N/A")])
def test_cell_without_a_value_is_refused(cell, cause):
    workbook(data=[["prompt", "answer"], ["a", cell]])
    with pytest.raises(InputError, match=f"line 2: 'answer' is {cause}"):
        load("a.xlsx")


@pytest.mark.parametrize("split", ["train[:10%]", "train[10%:]", "train[-15%:]", "train[25%:-5%]", "train[3:-2]"])
def test_slices_are_those_of_datasets(split):
    rows = [{"prompt": "a", "answer": number} for number in range(37)]
    (span,) = ReadInstruction.from_spec(split).to_absolute({"train": 37})
    for source in (tiny.write_jsonl("a.jsonl", rows), "saved"):
        Dataset.from_list(rows).save_to_disk("saved")
        assert [answer for _, answer in load(source, f"data.split={split}")] == list(range(span.from_, span.to))


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"}\n{"cut'), ("a.csv", "prompt\na\nb\nc,d\n")]
)
def test_slice_reads_no_further_than_its_end(name, text):
    Path(name).write_text(text)
    assert load(name, "data.split=train[1:2]") == [("b", None)]
