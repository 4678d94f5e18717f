"""A legend that shows users' names as they are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def add_legend(ax: Axes, handles: Sequence[Any], names: Iterable[str], **style: Any) -> None:
    """Add a legend. Names are set afterwards, as matplotlib interprets "$" and a leading "_"."""
    legend = ax.legend(handles, ["."] * len(handles), **style)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
