"""The gRPC server, and its services for agents and operators."""
