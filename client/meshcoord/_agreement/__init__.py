"""`agree()`, `decide()` and `pin_sharding()`."""
