"""Pictures of stacks. Each function returns matplotlib Axes."""

from dstack.data.libraries import require

require("matplotlib", "dstack.plot")

from dstack.plot.plane import decision_boundary, meta_features
from dstack.plot.scores import correlation, leaderboard
from dstack.plot.timeline import timeline

__all__ = ["correlation", "decision_boundary", "leaderboard", "meta_features", "timeline"]
