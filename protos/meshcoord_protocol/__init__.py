"""The messages, and the few things that coordinator, agent and client must agree on.

No Python name in this package is public.
"""
