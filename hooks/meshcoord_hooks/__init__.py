"""Our hooks in a worker: all that we patch of Python, torch and JAX. `table.py` lists the patches.

They run in whichever Python a wrapper starts, from 3.8 on, and delay each start. So they import
only the standard library, and at first only what is quick to load. No name here is public.
"""
