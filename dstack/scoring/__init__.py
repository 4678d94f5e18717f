"""Scorers, the leaderboard, thresholds and intervals, all on plain values."""
