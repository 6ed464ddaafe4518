"""The warm start: the script's opening is run ahead of time, and paused until a worker is needed.

The opening is the script up to its last import. It runs once and in order, so nothing is predicted,
hidden or repeated. `opening` pauses it before anything that isn't known to be harmless.
The agent's side is `template_process` and `standby_pool`.
"""
