"""The driver. pytest imports this package for its plugin, so it imports nothing itself."""
