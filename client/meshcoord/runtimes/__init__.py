"""One module for each framework. Only these import one."""
