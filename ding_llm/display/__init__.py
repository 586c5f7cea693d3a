"""HTML of rollouts, tokens and curves. It has no script, loads nothing, and takes its colours from the page."""

from .curves import curves_html
from .rollouts import Rollouts, rollouts_html
from .tokens import tokens_html

__all__ = ["Rollouts", "curves_html", "rollouts_html", "tokens_html"]
