"""Escaping, and the style that all views share."""

import html
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from ding_llm._core.log import visible

# Text has the page's colour and all else is translucent, which suits any theme. `&` must outrank Jupyter's rules.
_STYLE = """
&{font:13px/1.45 system-ui,sans-serif;color:inherit;max-width:1000px;text-align:left}
& code{all:unset;font:12px/1.5 ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace;white-space:pre-wrap;
overflow-wrap:anywhere;unicode-bidi:isolate}
& summary{cursor:pointer;display:list-item;opacity:.75;font-size:12px}
& .d-card{border:1px solid #8885;border-radius:6px;margin:8px 0;overflow:hidden}
& .d-head{background:#8882;padding:6px 10px}
& .d-row{display:flex;flex-wrap:wrap;gap:0 12px;padding:4px 10px;border-top:1px solid #8883;align-items:baseline}
& .d-row>details{min-width:6.5em}
& .d-row>details[open]{flex-basis:100%}
& .d-score{flex:0 0 72px;text-align:center;border-radius:4px;font-weight:600;font-variant-numeric:tabular-nums}
& .d-body{flex:1 1 0;min-width:0}
& .d-capped{max-height:32em;overflow:auto}
& .d-body>.d-pairs{grid-template-columns:minmax(7.5em,max-content) minmax(0,1fr)}
& .d-said{border-left:2px solid #8888;padding-left:6px;margin-left:-8px}
& .d-break{border-top:1px dashed #8888;margin-top:4px}
& mark{background:#f2cc0c88;color:inherit;padding:0}
& .d-up{background:#2ea04355}
& .d-down{background:#f8514944}
& .d-flag{background:#d2992255;border-radius:4px;padding:0 6px;font-size:12px}
& .d-dim{opacity:.75;font-size:12px}
& .d-pairs{display:grid;grid-template-columns:max-content minmax(0,1fr);gap:2px 12px;align-items:baseline}
& .d-facts{display:flex;flex-wrap:wrap;gap:2px 18px;margin:4px 0}
& .d-tokens span{border-right:1px solid #8886}
& .d-given{opacity:.6}
& .d-trained{border-bottom:2px solid #388bfd}
& .d-plots{display:flex;flex-wrap:wrap;gap:6px 14px;margin:6px 0}
& .d-bar{display:inline-block;width:120px;height:8px;margin-right:10px;border-radius:4px;background:#8884}
& .d-bar span{display:block;height:100%;border-radius:4px;background:#388bfd}
& img{display:block;max-width:100%;margin:2px 0;border:1px solid #8885}
& svg{display:block;max-width:100%}
& svg text{fill:currentColor;font-size:10px;opacity:.75}
""".replace("\n", "").replace("&", ".ding-llm.ding-llm.ding-llm")


def page(*parts: str) -> str:
    """The parts in one styled block. Its two other classes keep MathJax 2 and 3 away."""
    return f'<div class="ding-llm tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>{"".join(parts)}</div>'


def escape(value: Any) -> str:
    """The value as HTML text, without line breaks, after which a Markdown host would read on as Markdown."""
    return html.escape(visible(str(value))).replace("\n", "&#10;")


def code(value: Any) -> str:
    """The value in a `<code>` tag, which typesetters of mathematics pass over."""
    return f"<code>{escape(value)}</code>"


def dim(text: Any) -> str:
    return f'<span class="d-dim">{escape(text)}</span>'


def details(title: str, body: str, is_open: bool = False) -> str:
    return f"<details{' open' if is_open else ''}><summary>{escape(title)}</summary>{body}</details>"


def pairs(rows: Iterable[tuple[Any, str]]) -> str:
    """Two columns: a name, and HTML."""
    return f'<div class="d-pairs">{"".join(f"{dim(name)}<div>{body}</div>" for name, body in rows)}</div>'


def facts(values: Iterable[tuple[str, Any]]) -> str:
    cells = (f"<span>{dim(name)} <b>{escape(number(value))}</b></span>" for name, value in values)
    return f'<div class="d-facts">{"".join(cells)}</div>'


def number(value: Any) -> str:
    """A float to three digits, or in full from a thousand up. Anything else as `str` gives it."""
    if not isinstance(value, Real) or isinstance(value, Integral):
        return str(value)
    return f"{float(value):.0f}" if 999 < abs(float(value)) < 1e7 else f"{float(value) + 0.0:.3g}"


def counted(count: int, one: str, many: str = "") -> str:
    """Such as "1 step" or "2 steps"."""
    return f"{count} {one if count == 1 else many or one + 's'}"


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
