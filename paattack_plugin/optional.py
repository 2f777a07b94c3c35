"""Libraries that come with an extra."""

import importlib
from typing import Any


def require(library: str, extra: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f'This needs {library}: run pip install ".[{extra}]" in the checkout.') from error
