"""The patches of torch. They get its modules as arguments, and never import it."""
