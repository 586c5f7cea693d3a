"""The numeric reward reads the number that a reader sees."""

import random
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Experience, load_problems
from ding_llm.rewards import Scorer, numeric_reward
from ding_llm.rewards.numeric import final_number, reference_number

MINUS, EN_DASH, EM_DASH, NARROW_SPACE, TIMES = "\u2212", "\u2013", "\u2014", "\u202f", "\u00d7"

CLEAR = {
    "1234": [
        r"\boxed{1\,234}", "1 234", "1'234", "1_234", "1&nbsp;234", r"1\hspace{1pt}234",
        r"$1{,}234$", r"\boxed{1\;234}", "\uff11\uff12\uff13\uff14",
    ],
    "10000": [r"\boxed{10,\!000}", r"\boxed{10,\! 000}", r"10\text{,}000", "10 thousand", "1e4", f"1 {TIMES} 10⁴"],
    "100000": ["Rs. 1,00,000", "₹1,00,000", "$100k"],
    "1234.5": ["1.234,5", "$1,234.50", "1 234,5 €", "USD1234.5"],
    "2500000": ["2.5 million", "$2.5M", r"\boxed{2.5 \times 10^{6}}", "2.500.000"],
    "0.125": ["0,125", ".125", r"\boxed{0{,}125}", "⅛"],
    "0.5": [
        r"\frac12", r"\boxed{\dfrac 1 2}", r"\tfrac1{2}", r"{1 \over 2}", "½", "1/2 or 0.5", r"\boxed{\frac12 = 0.5}",
    ],
    "1.5": ["1 1/2", "1½", r"1\frac{1}{2}", r"\boxed{1 \frac12 \text{ cups}}", "1,5", "3 / 2"],
    "-1.5": ["-1 1/2", r"-\frac{3}{2}", r"\frac{-3}{2}", r"\frac{3}{-2}", r"\boxed{- \frac32}"],
    "-5": [
        f"{EN_DASH}5", "-€5", "€-5", "-US$ 5", "-**5**", "minus 5", "negative 5", "x = - 5", "(-5)", "答案是-5",
        r"-\$5", r"\boxed{{-}5}", "&minus;5", "负5",
    ],
    "2.5": [r"\boxed{2{,}5}", "$2.5$ mm", "2.5 mm"],
    "3": [
        "3x as many", "3x faster", "3 grand children", "3mph", "The answer is (3)", "0.03 (3%)", "In 2 days 3 came",
        "The price fell from 50 to 3.", "It rose from 2 kg to 3 kg.", r"\boxed{3 \text{ over-ripe apples}}",
    ],
    "25": [
        "25 m^2", "25 m²", "25m2", r"25 \text{ cm}^{2}", r"\boxed{25\,\mathrm{m/s^2}}", "25 g of CO2", "25 m s^{-1}",
    ],
    "42": [
        "The answer is 42!", "**Answer:** 42", "Answer:42", "*42*", "_42_", "`42`", "<b>42</b>", '{"answer": 42}',
        "42...", "6 * 7 = <<6*7=42>>42", "6 x 7 -> 42", "答案是42。", "42nd", "42kg", "42°C", "42%", "$42/hour",
        "$42 a day", "42/day", "In 2020, 42 people came.", "It is 42, not 41.", f"The result{EM_DASH}42",
        "a 42-year-old", "Step 3: 42", "> 42", "Steps:\n- 6 times 7\n- 42", "Final answer - 42",
        "She has 42 quarters.", r"\[ x \approx 42 \]", "x_1 = 42", r"\boxed{x = 42}", r"\boxed {42} in 3 steps",
        r"\fbox{42}", r"\boxed{\textbf{\$42}}", r"Use \boxed{}: 42", "42 (apples)",
        r"\boxed{41} is wrong, so \boxed{42}", r"\boxed{\boxed{42}}", "#### $42 for 3 days", "#### **42**",
        "####\n42", "+42", "It's 42.", "It takes 42 minutes.", "(so she has 42)", "(42 in all)", "42 I think",
        "There are 42 T-shirts.", "So, 42.", "2520 seconds or 42 minutes", "0.42 or 42%", "42 miles", r"\boxed{42.}",
        r"\boxed{42\%}", r"\boxed{42^{\circ}}", "42 mph", "42 km/h", "42 ml", "42 p.m.", "Here's 42", "42\n\n---",
    ],
}  # fmt: skip
UNCLEAR = [
    "10-3", "3 + 4", "6 * 7", f"6 {TIMES} 7", r"6 \cdot 7", "6x7", "2^3", "2**3", "2³", "10^{3}", "5 + x", "x/2",
    "x - 5", "2x", "1,2,3", "3, 4", "(3, 4)", "1, 234 dollars", "1.2.3", "12,34,5", "5 12", "3:30", "3 : 4",
    "2020-01-05", "1/2/2020", "1/0", "4 or 5", "between 4 and 5", "4 to 5", f"4{EN_DASH}5", "3 out of 4",
    "10 minus 5", "2 hours 30 minutes", "5'11\"", "√2", "sqrt(2)", r"3\sqrt{2}", r"\sqrt[3]{8}", r"\frac{x}{2}",
    r"\frac{2}{x}", r"\frac{\sqrt3}{2}", r"2\pi", "2π", "2 pi", "3i", r"\pm 5", "±5", "x > 5", r"x \le 5",
    r"0.\overline{3}", "0.333...", "101_2", "101₂", "(7)", "($7)", "It is - 5", "5 and a half", "3 squared",
    "3 dozen", "5k", "5 lakh", "3万", "2,5 Mio", "2 million 500", "half of 10", "-(5)", "1 3/2", r"\boxed{3, 4}",
    r"\boxed{x=3, y=4}", r"\boxed{3 \text{ or } 4}", r"\boxed{3} or \boxed{4}", r"\boxed{5!}", r"\boxed{x \ge 5}",
    r"7 so \boxed{\text{none}}", r"\boxed{12", r"\boxed{2^{10}}", r"\boxed{2\mathrm{e}}", r"\boxed{|-5|}",
    "#### 3 or 4", "#### 3+4", "no idea", "",
    "--5", r"-\boxed{5}", r"\boxed{5}\sqrt{2}", "2 to the power 3",
    r"\boxed{5} million", r"\boxed{5}/7", r"2^{\boxed{5}}", r"\frac{1}{\boxed{5}}", r"\frac{\boxed{5}}{7}",
    r"minus $\boxed{5}$", r"-\$\boxed{5}", r"\boxed{5} \times 10^3", r"\boxed{5}\frac12", r"\sqrt{\boxed{5}}",
    "-kr 5", "-zł 5", "5 mill", "5 MM", "5 grand", "5 grand each", "10<sup>3</sup>", r"\boxed{2abc}", "3x dollars",
    r"\boxed{[1,100]}", "[1,100]", r"\boxed{(2,5]}", r"\boxed{2,5}", r"\boxed{\{1,100\}}", "(7%)", "€ 1.000", "1.000 €",
    "2 kg 500 g", "1 m 80 cm", "5 ft 11", "5 euros and 50 cents", "5 euros 50", "1 in 6", "It ranges from 4 to 5.",
    r"$\boxed{41}$ or maybe $\boxed{42}$", r"\boxed{1}, \boxed{2}, \boxed{2}", "The answer is ($42)", "Profit is (42)",
]  # fmt: skip


@pytest.mark.parametrize(("text", "value"), [(text, value) for value, texts in CLEAR.items() for text in texts])
def test_clear_reply(text, value):
    assert final_number(text) == Fraction(value)


@pytest.mark.parametrize("text", UNCLEAR)
def test_unclear_text_matches_no_part_of_itself_and_is_no_answer(text):
    assert final_number(text) is None
    with pytest.raises(ValueError, match="not one number"):
        reference_number(text)


@pytest.mark.parametrize(
    "frame",
    [
        r"\(@\)", "\\[\n@\n\\]", "$$@$$", "**@**", r"\mathbf{@}", r"\Large @", r"x \Longrightarrow @", r"\$@", "is@",
        r"$@ \text{ m}.$", r"@\text{m}^2", r"@^\circ", r"@\%", "@ dollars", "= 42 @", "In step 3, @.", "6 * 7 = @",
        r"\begin{align}x &= @ \end{align}", r"\text{Answer: } @", "Answer:\n- @\n- 3 steps", "(so @)", "@<|im_end|>",
    ],
)  # fmt: skip
def test_box_is_paid_amid_what_leaves_its_value_alone(frame):
    assert final_number(frame.replace("@", r"\boxed{42}")) == 42


@pytest.mark.parametrize(
    "answer", ["5 K", "$2.5 mm", "$2.5 bn", "$2.5m", "2.5 M", "5 million", "1,5", "less than 5", "5 or more", "5-"]
)
def test_answer_that_could_mean_two_things_is_refused(answer):
    with pytest.raises(ValueError, match="not one number"):
        reference_number(answer)


def grouped(whole, separator):
    return f"{whole:,}".replace(",", separator)


def written_number(rng, with_unit=True):
    """A value, the text that spells it, and whether that is LaTeX."""
    whole, latex = rng.randrange(1, 10 ** rng.randint(1, 8)), rng.random() < 0.5
    separators = ["", ",", "{,}", "\\,", ",\\!", "\\ ", "~"] if latex else ["", ",", " ", NARROW_SPACE, "\xa0", "'"]
    decimals = str(rng.randrange(1, 1000)).zfill(rng.randint(1, 3))
    bottom = rng.randint(2, rng.choice([9, 99]))
    top = rng.randrange(1, bottom)
    fraction = (
        rng.choice([f"\\frac{{{top}}}{{{bottom}}}", f"\\dfrac{{{top}}}{{{bottom}}}"]) if latex else f"{top}/{bottom}"
    )
    fraction = f"\\frac{top}{bottom}" if latex and bottom < 10 and rng.random() < 0.5 else fraction
    small, power = whole % 9 + 1, rng.randint(-9, 9)
    tens = rng.choice(
        [f" \\times 10^{{{power}}}", f"\\cdot10^{{{power}}}"] if latex else [f"e{power}", f" x 10^{power}"]
    )
    value, text = rng.choice(
        [
            (whole, grouped(whole, rng.choice(separators))),
            (f"{whole}.{decimals}", f"{grouped(whole, rng.choice(separators))}.{decimals}"),
            (f"{whole + 1000}.{decimals}", f"{grouped(whole + 1000, rng.choice('. '))},{decimals}"),
            (f"0.{decimals}", rng.choice(["0.", "0,", "."]) + decimals),
            (Fraction(top, bottom), fraction),
            (small + Fraction(top, bottom), f"{small}{rng.choice(['', ' ']) if latex else ' '}{fraction}"),
            (f"{small}.{decimals}e{power}", f"{small}.{decimals}{tens}"),
        ]
    )
    sign = rng.choice(["", "", "", "-", MINUS, EN_DASH])
    currency = rng.choice(["\\$", "\\pounds ", "\\text{€}"] if latex else ["$", "€", "£", "¥", "US$", "R$ ", "CHF "])
    units = (
        ["\\%", "^\\circ", "\\text{ kg}", "\\,\\mathrm{m}^2", "\\text{ cm}^{3}"]
        if latex
        else ["%", "°", " m^2", " cm³", " km/h", " €"]
    )
    unit = rng.choice(units) if with_unit else ""
    text = rng.choice([sign + text, sign + currency + text, currency + sign + text, sign + text + unit])
    if "€" in text or "R$" in text:  # "€1.000" is unclear, and "€1.0000" is not.
        text = re.sub(r"(?<![\d.,])\d{1,3}\.\d{3}(?= €|$)", r"\g<0>0", text)
    return Fraction(value) * (-1 if sign else 1), text, latex


def test_numbers_as_people_write_them_are_paid_and_no_wrong_one_is():
    rng = random.Random(0)
    for _ in range(1500):
        value, text, latex = written_number(rng)
        frames = ["\\boxed{@}", "So $\\boxed{@}$, after 3 steps.", "\\[ x = @ \\]", "It is $@$."]
        frames = (
            frames if latex else ["@", "2 + 2 = 4, so it is @.", "**@**", "#### @\n3 steps", "<answer>@</answer> 7"]
        )
        reply = rng.choice(frames).replace("@", text)
        # As the reading is the value, no other answer can be paid.
        assert final_number(reply) == value == reference_number(text), reply
        assert numeric_reward([reply] * 3, [str(value), str(-value), str(value * 10)]) == [1, 0, 0], reply


def test_two_numbers_in_one_expression_are_never_paid():
    rng = random.Random(0)
    for _ in range(1000):
        (first_value, first, _), (second_value, second, _) = (written_number(rng, with_unit=False) for _ in range(2))
        unit = rng.choice(["", "", "%", " km/h", "\\text{ cm}^2"])
        text = (
            first + unit + rng.choice([" + ", " - ", " \\times ", " or ", " to ", "^", " \\pm ", " < "]) + second + unit
        )
        reply = rng.choice(["\\boxed{@}", "The answer is @.", "#### @"]).replace("@", text)
        assert final_number(reply) is None or first_value == second_value, reply


@given(st.text("0123456789-+.,/e$# \\boxed{}frac^²½'\n"))
def test_no_reply_breaks_the_reward(text):
    assert numeric_reward([text, text + "\n#### 5"], ["5", "5"])[1] == 1


def rewards_for(tmp_path, table, replies):
    (path := tmp_path / "data.csv").write_text(table)
    cfg = load_config({})
    problems, scorer = load_problems(cfg, path), Scorer(cfg)
    scorer.check(problems)
    rows = [
        Experience([1, 2], [0, 1], problem=problem, completion=text)
        for problem, text in zip(problems, replies, strict=True)
    ]
    scorer.score(rows)
    return [row.reward for row in rows]


def test_semicolon_file_has_decimal_commas(tmp_path):
    table = "prompt;answer\na;0,125\nb;0,125\nc;2,5\nd;1.234,5\n"
    assert rewards_for(tmp_path, table, ["0.125", "125", "2.5", "1234.5"]) == [1, 0, 1, 1]


@pytest.mark.parametrize("table", ["prompt;answer\na;1,250\nb;7\n", 'prompt,answer\na,1.250\nb,"0,5"\n'])
def test_separator_is_unclear_where_commas_may_be_decimal(tmp_path, table):
    with pytest.raises(InputError, match=r"line 2: .*Write 1250 or 1\.2500"):
        rewards_for(tmp_path, table, "ab")
