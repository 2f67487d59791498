"""The workers of one iterator, as the trainer holds and watches them."""
