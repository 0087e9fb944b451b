"""What a host computes on."""
