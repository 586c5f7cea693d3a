"""Finds the numbers in a text, each with the value that a reader would give it."""

import re
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from .notation import UNCLEAR

_DIGITS = r"(?:\d+(?:[.,'_]\d+| \d{3}(?![\d/]))*|(?<![\w.])\.\d+)"
_SCALES = {"thousand": 10**3, "million": 10**6, "mn": 10**6, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"(?P<sign>(?<![A-Za-z\d)}}%-])[-+])?(?:(?P<whole>\d{{1,9}}) (?=\d+/\d))?(?P<digits>{_DIGITS})"
    rf"(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))?(?: ?/ ?(?P<denominator>-?{_DIGITS}))?"
    rf"(?: ?(?P<scale>(?ai:{'|'.join(_SCALES)}))s?\b)?"
)
# The ways to group digits, each with its decimal mark. The first that fits is taken, so 1,234 and 1.234 are English.
_GROUPINGS = (
    (re.compile(r"\d*\.?\d+"), "."),
    (re.compile(r"(?!0)\d{1,3}([,' _])\d{3}(?:\1\d{3})*(?:\.\d+)?"), "."),
    (re.compile(r"(?!0)\d{1,2}(?:,\d\d)+,\d{3}(?:\.\d+)?"), "."),
    (re.compile(r"\d+,\d+|(?!0)\d{1,3}([.' ])\d{3}(?:\1\d{3})*(?:,\d+)?"), ","),
)

# What stands around a number decides whether it is one. These patterns see so many characters on each side.
_CONTEXT = 40
_NO_ANSWER_BEFORE = re.compile(r"(?:[A-Za-z](?<!\dx)(?:_\{?)?|(?:\bnot|n't) )\Z")  # CO2, x_1, not 5.
_OPERAND = r"(?:[\d)}\]%π]|(?<![A-Za-z'])[A-Za-z]|\\[a-z]+)"
_PART_BEFORE = re.compile(
    rf"""(?:
        (?:{_OPERAND}\ *[-+*/<>] | [\^÷±∓√∛π≤≥≠<] | [<>!]= | \+/-? | --) [\ ({{]*
        | [\w)}}][-/] | \d[_:]\{{? | \d\ :\ | [\w}}\]]\{{\ * | [A-Za-z]\( | -\ *[({{] | \\[A-Za-z]+[\ ({{\[]*
        | \b(?:sqrt|log|ln|sin|cos|tan|(?:root|half|third|quarter)\ of|power(?:\ of)?|mod|twice)\ +
        | \b(?:is|be|equals)\ +-\ + | (?<![\w)}}-])-[^\W\d]{{1,4}}\.?\ ?  # -kr 5
    )\Z""",
    re.VERBOSE,
)
_SPACED_SIGN = re.compile(r"(?:\A|[=:]) *- +\Z")
# Letters that may touch a number. Others, as in 2x or 5k, may change its value.
_UNIT = (
    r"(?:[kcmnμ]?[gmlsLVWJNA]|[kMG]?(?:Hz|Wh?|Pa)|[kKMGT][Bb]|[CFhp]|st|nd|rd|th|[ap]m|ft|in|mi|lb|oz|hr|yd"
    r"|[mk]ph|rpm|mol|deg|(?:min|sec|hr|lb|yr|day|hour|week|year|mile|cent)s?|feet|[a-z]{5,}"
    r"|x(?=\ (?:as\ (?:many|much|\w+\ as)|more|less|the|[a-z]{3,}er)\b))"
)
_PART_AFTER = re.compile(
    rf"""
    \ *(?:[\^√π±÷‰≤≥≠{UNCLEAR}]|[<>]=?\ *[-.\d]|\\(?![{{}}])[A-Za-z]|_\{{?\d)
    | \.?\\overline | \.\(\d | \(\w\) | -\s*\Z | \ *[)}}]+\ *[\^/*]
    | \ *[-+*/]\ *-?(?:\.\d|[\d(\\π√]|[a-cefi-knp-rt-z]\b(?!\ [a-z]{{2}})) | :\d | \ :\ \d
    | (?!{_UNIT}\d?\b)[A-Za-z] | \ +[beijknqruvwxyzBM](?![\w'&-]|\.\w|\ [a-z]{{2}}) | \ *(?:[十百千万萬亿億]|MM\b)
    | (?![\ -]*grand[\ -]?(?:child|kid|son|daughter|parent|mother|father|piano))
    [\ -]*(?i:pi|sqrt|squared|cubed|factorial|dozens?|hundreds?|grand|lakhs?|crores?|halves|thirds|fourths|fifths
        |(?:six|seven|eigh|nin|ten|hundred|thousand)ths|thousand|(?:[mb]|tr|quadr)illi?(?:[oó]n|ard)\w*|mi[ol]|mille?
        |m(?:l?n|rd)|[bt]r?n|bln|bil|tsd|млн|млрд|тыс\w*|and\ (?:a|one|two|three)[\ -](?:half|third|quarter)s?)\b
    """,
    re.VERBOSE,
)
# Between two numbers: a range, a choice, or a calculation in words.
_JOINED = re.compile(
    r"[ %°]*(?:,? *(?:or|and|to|or maybe|out of|of|in|in every|per|分之"
    r"|over|plus|times|divided by|point|x|&|\.\.\.?))? *"
    r"| *[a-z/%°]* *(?:[-+*<>^±]|\\pm) *"
)
# With another unit, the second restates the first: "120 minutes or 2 hours".
_SAME_UNIT = re.compile(r" *([A-Za-z/]+),? +(?:or|to) +\0 *\1\b")
_LISTED = re.compile(r"[ %°]*[,;] *")
# The second is a result, and no end of a range: "fell from 50 to 42".
_CHANGE = re.compile(
    r"\b(?:fell|falls|rose|rises|grew|grows|drop(?:s|ped)|(?:increas|decreas|reduc|chang)e[sd]|up|down) from +\Z"
)
_MEASURE = (
    r" ?(?:(?:year|month|week|day|hour|hr|minute|min|second|sec|dollar|euro|cent|pound|ounce|lb|stone|yard"
    r"|(?:kilo|centi|milli)?(?:gram|met(?:er|re)|lit(?:er|re)))s?|[kcm]?[gmlL]|[hs]|pence|feet|foot|ft|inch(?:es)?|oz"
    r"|['\"°])"
)
_FIRST_MEASURE, _SECOND_MEASURE = re.compile(rf"{_MEASURE},? ?(?:and )?"), re.compile(rf"(?:{_MEASURE}| in)(?![a-z])")


class Number(NamedTuple):
    value: Fraction | None
    """None: it is only a part of what is meant, as in `2^3`, `3:30` or `4 or 5`, or cannot be read."""
    match: re.Match[str]

    @property
    def has_decimal_comma(self) -> bool:
        return _decimal_mark(self.match["digits"]) == ","


def find_numbers(text: str, last: int | None = None) -> list[Number]:
    """The numbers of a text in `plain_notation`, in order: all, or the `last` few."""
    backwards = reversed(list(_NUMBER.finditer(text)))
    candidates = (match for match in backwards if not _NO_ANSWER_BEFORE.search(_before(match)))
    matches = list(islice(candidates, last))[::-1]
    values = [_value_in_context(match) for match in matches]
    numbers = list(map(Number, values, matches))
    for index in range(1, len(matches)):
        first, second = matches[index - 1], matches[index]
        earlier = values[index - 1]
        restated = earlier is not None and values[index] in (earlier, earlier * 100 if _is_percent(second) else earlier)
        if _is_change(first, second):
            numbers[index - 1] = Number(None, first)
        elif _belong_together(first, second, restated):
            numbers[index - 1 : index + 1] = Number(None, first), Number(None, second)
    return numbers


def changes_value(before: str, after: str) -> bool:
    """Whether the `plain_notation` on either side of a number signs it, scales it, or makes it part of a formula."""
    signed = before.endswith("-") or re.search(r"= *- +\Z", before)
    return bool(signed or _is_part(before[-_CONTEXT:], after[:_CONTEXT]) or re.match(r" *\d+/\d", after))


def _is_part(before: str, after: str) -> bool:
    return bool(_PART_BEFORE.search(before) or _PART_AFTER.match(after))


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _CONTEXT, 0) : match.start()]


def _after(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + _CONTEXT]


def _is_percent(match: re.Match[str]) -> bool:
    return _after(match).lstrip().startswith("%")


def _is_change(first: re.Match[str], second: re.Match[str]) -> bool:
    between = first.string[first.end() : second.start()]
    return bool(_CHANGE.search(_before(first)) and re.fullmatch(r" ?[\w/%°]{0,12} +to +", between))


def _belong_together(first: re.Match[str], second: re.Match[str], restated: bool) -> bool:
    """Whether two numbers form one expression. `restated`: both have the same value, as in "1/2 or 50%"."""
    between = first.string[first.end() : second.start()]
    if len(between) > _CONTEXT or (restated and between.strip(" ,") == "or"):
        return False
    if _LISTED.fullmatch(between):  # Unless a sentence goes on, as in "In 2020, 42 people came".
        could_be_one = len(first["digits"]) <= 3 and len(second["digits"]) == 3
        return could_be_one or not re.match(r"%? ?[^\W\d]", _after(second))
    if _FIRST_MEASURE.fullmatch(between):  # "2 hours 30 minutes" and "5 ft 11", but not "In 3 days 42 people came".
        unit_left_out = re.search(r"f(?:ee|oo)?t ?\Z", between) or not re.match(r" ?[^\W\d]", _after(second))
        if _SECOND_MEASURE.match(_after(second)) or (unit_left_out and "," not in between):
            return True
    return bool(_JOINED.fullmatch(between) or _SAME_UNIT.match(f"{between}\0{_after(second)}".replace(UNCLEAR, "")))


def _value_in_context(match: re.Match[str]) -> Fraction | None:
    before, after = _before(match), _after(match)
    value = _value(match)
    if value is None or _is_part(before, after) or _brackets_leave_doubt(match):
        return None
    if value.denominator > 1 and after.startswith("..."):
        return None
    if spaced := _SPACED_SIGN.search(before):  # Only in an equation is it surely no dash or bullet.
        return -value if "=" in spaced[0] and not match["sign"] else None
    return value


def _brackets_leave_doubt(match: re.Match[str]) -> bool:
    """Whether brackets make a number unclear: `[1,100]` may be a pair, and `(7)` is a loss to an accountant."""
    before, after = _before(match), _after(match)
    if "," in match["digits"] and re.search(r"(?:[(\[\]]|\\\{) *\Z", before) and re.match(r" *(?:[)\[\]]|\\\})", after):
        return True
    if match["sign"] or not re.search(r"\( *\Z", before) or not re.match(r" *(?:%|[A-Z]{3})? *\)", after):
        return False
    if _is_percent(match):
        return not re.search(r"\d *\( *\Z", before)  # "1/4 (25%)"
    return not (match[0].isdecimal() and after.startswith(")") and re.search(r"(?i)\banswer(?: is|:) +\(\Z", before))


def _value(match: re.Match[str]) -> Fraction | None:
    numerator = _decimal(match["digits"], match["exponent"] or "")
    below = match["denominator"] or "1"
    denominator = _decimal(below.removeprefix("-"))
    if numerator is None or not denominator:
        return None
    value = numerator / denominator
    if match["whole"]:
        if value >= 1:
            return None
        value += int(match["whole"])
    if match["scale"]:
        value *= _SCALES[match["scale"].lower()]
    return -value if (match["sign"] == "-") != below.startswith("-") else value


def _decimal(digits: str, exponent: str = "") -> Fraction | None:
    if (mark := _decimal_mark(digits)) is None:
        return None
    return Fraction(Decimal(re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".") + exponent))


def _decimal_mark(digits: str) -> str | None:
    return next((mark for pattern, mark in _GROUPINGS if pattern.fullmatch(digits)), None)
