"""Decides whether a call may run at a site, and what may leave it. Start at `guard`."""
