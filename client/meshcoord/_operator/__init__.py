"""The operator client. It is the only part of this package that uses gRPC."""
