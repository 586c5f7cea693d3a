"""Rewrites the ways in which numbers are typeset (LaTeX, Markdown, Unicode, currencies) as plain text."""

import html
import re
import unicodedata
from collections.abc import Callable

UNCLEAR = "\ufffd"
"""Follows a number whose currency, which the plain text drops, leaves its value in doubt."""

_SIGNS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\u02d7\u2796", "-")
    | {"\u2019": "'", "\u00ba": "°", "\uff0c": ", ", "\u066b": ".", "\u066c": ",", "\u2215": "/", "\u200b": ""}
)
_CURRENCY = r"[$£¥\u20a0-\u20bf]|\b(?:[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|RM|Rp)(?= ?-?\.?\d)"
_NO_DOLLAR = r"(?:[\u20a0-\u20bf]|(?<![A-Za-z])(?:EUR|[Ee]uros?|R\$|Rp|kr|zł)(?![A-Za-z]))"
_POINTED = r"(?<![\d.,])[1-9]\d{0,2}\.\d{3}(?![.,]?\d|[eE][-+]?\d)"
_ARGUMENT = r" ?(?:\{ ?(-?[\d.][\d., ]{0,40}?) ?\}|(\d))"
_SCALES = {"k": "thousand", "m": "million", "mm": "million", "b": "billion", "t": "trillion"}

# Before Unicode's normalisation, which would turn 5² into 52 and 1½ into 11/2.
_RAISED = (
    (r"[⁺⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
    (r"[₀-₉]+", r"_{\g<0>}"),
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    (r"(?<=[A-Za-z]) ?\u2014 ?", ", "),  # An em dash after a word is punctuation.
)
# In this order. Two spaces keep apart what must not be read as one number.
_RULES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"<sup>", "^"),
    (r"<sub>", "_"),
    (r"<<[^<>\n]*>>|</?[a-z]{1,8}>", "  "),  # GSM8K's calculator notes, and HTML.
    (r"[-=]{1,3}>|\\(?:(?:[Ll]ong)?[Rr]ightarrow|implies|therefore)", " so "),
    (r"(?<=[\d)])\*\*(?=\d)", "^"),
    (r"\*\*|__|`", ""),
    (r"\\\\|\\(?:begin|end)\{\w+\*?\}|\\newline|\\tag\{\w+\}", "\n"),
    (r"(?i)\\(?:large|huge)(?![a-z])", ""),
    (r"\\textminus ?|[负負] ?(?=\.?\d)", "-"),
    (r"\\(?:! ?|left(?![a-z])|right(?![a-z])|displaystyle|color\{\w+\}|(?=[$%]))|&(?==)|(?<==)&", ""),
    (r"\\(?:[,;: ]|(?:thin|med|thick|en)space ?)| ?\\[hm]space\*?\{[^{}]*\} ?|(?<=\d)~", " "),
    (r"\\(?:[()\[\]]|q?quad|checkmark|(?:black)?square)", "  "),
    (r"\\approx|≈", "="),
    (r"\\(?:times|cdot)|[\u00d7·⋅]", "*"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
    (r"\\(?:euro|pounds|yen)(?:\{\})? ?", "$"),
    (r"\\(?:mu|Omega) ?", " unit"),
    # Twice, for one within another.
    *[(r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|mbox|bm|boldsymbol|underline|num) ?\{([^{}]*)\}", "\0\\1")] * 2,
    (r"(?<=\d)\0+(?=[A-Za-z])", " "),
    (r"\0", ""),
    (r"\{([-,.])\}", r"\1"),
    (r"(?<=\d) {2,}(?=[A-Za-z])", " "),
    (r"(?<=\d) ?(?:\*|x) ?10 ?\^ ?(?:\{ ?([-+]?\d{1,3}) ?\}|([-+]?\d{1,3})(?!\d))", r"e\1\2"),
    (r"\{(\d+) ?\\over ?(\d+)\}", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?=\\(?:[dtcs]|nice)?frac)", " "),
    (rf"\\(?:[dtcs]|nice)?frac{_ARGUMENT}{_ARGUMENT}", r"\1\2/\3\4  "),
    (
        r"(?i)(?<=[$£¥€₹])(\d[\d.,]{0,20}) ?([kb]|mm?|t(?<! t))\b(?![/^]| ?\$(?!\d))",  # Unless the $ opened a formula.
        lambda match: f"{match[1]} {_SCALES[match[2].lower()]}",
    ),
    (r"([A-Za-z]{2}|[ \d/][ms]) ?\^ ?(?:\{-?\d\}|-?\d(?!\d))", r"\1"),  # The power of a unit.
    (rf"{_NO_DOLLAR} ?-?{_POINTED}|{_POINTED}(?= ?{_NO_DOLLAR})", rf"\g<0>{UNCLEAR}"),  # One euro, or a thousand.
    (rf"\( ?(?:{_CURRENCY}) ?\d+(?= ?\))|\( ?\d+(?= ?(?:{_CURRENCY}) ?\))", rf"\g<0>{UNCLEAR}"),  # Perhaps a loss.
    (rf"(?<=\d) ?(?:(?:{_CURRENCY}) ?){{1,3}}(?=\.?\d)", "  "),
    (rf"(?<=-)(?:{_CURRENCY}) ?|{_CURRENCY}", ""),
    (r"(?i)\b(?:minus|negative) (?=\.?\d)", "-"),
)


def plain_notation(text: str) -> str:
    """The text with fractions as `1/2`, powers of ten as `1e3`, `-` for each minus, and no currency signs."""
    text = re.sub(r"&#?\w{1,16};", lambda entity: html.unescape(entity[0]), text)
    for pattern, replacement in _RAISED:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text.translate(_SIGNS)).translate(_SIGNS).replace("\u2044", "/")
    for pattern, rewrite in _RULES:
        text = re.sub(pattern, rewrite, text)
    return text
