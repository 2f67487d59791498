"""SharedCache: its keys, its results, and the store that holds them."""
