"""The folder that is put on a JAX worker's PYTHONPATH."""
