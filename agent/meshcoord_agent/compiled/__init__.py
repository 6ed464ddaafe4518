"""What workers have compiled: kept from one generation to the next, and shared between hosts."""
