"""The coordinator: it decides which host runs which ranks, and when. It never runs code.

No Python name in this package is public.
"""
