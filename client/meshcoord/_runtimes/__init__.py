"""One module for each framework, and its helpers. Only these import one."""
