"""Pictures of stacks. Each function returns matplotlib Axes."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "dstack.plot draws with matplotlib, which is not installed. Run `pip install matplotlib`, "
        'or `pip install ".[plot]"` in the project\'s folder.',
        name="matplotlib",
    )

from dstack.plot.plane import decision_boundary, meta_features
from dstack.plot.scores import correlation, leaderboard
from dstack.plot.timeline import timeline

__all__ = ["correlation", "decision_boundary", "leaderboard", "meta_features", "timeline"]
