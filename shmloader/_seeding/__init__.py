"""The random generators that get saved and restored."""
