"""The patches of JAX. They get its modules as arguments, and never import it."""
