"""Renders leaderboards, a paper's tables and figures, and the HTML report."""
