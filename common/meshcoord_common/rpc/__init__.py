"""How we use gRPC: channels, the token, TLS, and finding the leader."""
