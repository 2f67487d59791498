"""The random generators that get seeded, saved and restored, and the keys that seed them."""
