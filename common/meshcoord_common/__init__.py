"""What the agent, the coordinator and the operator client share. No worker imports it.

No Python name in this package is public.
"""
