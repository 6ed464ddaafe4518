"""What a failed worker's exit status and last output say of the cause."""
