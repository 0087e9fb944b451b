"""What `podslice ckpt` does: list, verify, compare and convert."""
