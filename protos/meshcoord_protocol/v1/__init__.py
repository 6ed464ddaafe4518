"""Version 1 of the protocol. `make protos` generates the modules from the .proto files."""
