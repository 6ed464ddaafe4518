"""Callbacks that make a training library's own loop count its steps, and stop without a loss."""
