"""RL post-training of language models as a chain of middleware."""

from pathlib import Path as _Path

from ding_llm.errors import InputError

__version__ = "0.1.0"
__all__ = ["InputError", "__version__"]

# In a checkout, middleware/ and policies/ lie beside this package rather than inside it.
_here = _Path(__file__).parent
if not (_here / "policies").is_dir():
    __path__.append(str(_here.parent))
