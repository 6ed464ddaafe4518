"""The JAX runtime. This file stays empty, as `hooks` is imported before jax is."""
