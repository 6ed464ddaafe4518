"""The agent's side of standbys: what they import, when they start, and when they are given up.

`pool` is the place to start. The standby process itself is in `template/standby.py`.
"""
