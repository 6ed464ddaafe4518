"""What a script will import, read from its source so that the template can import it first."""
