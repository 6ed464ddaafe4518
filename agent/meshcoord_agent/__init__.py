"""The agent, `meshrun`: it joins a job, and runs and watches one host's workers.

No Python name in this package is public.
"""
