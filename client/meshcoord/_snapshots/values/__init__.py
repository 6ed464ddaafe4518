"""The kinds of value that a state may hold, each with how it is taken apart and put together."""
