"""`snapshot()` and `restore()`. A rank's state becomes pieces of bytes, and an index in JSON."""
