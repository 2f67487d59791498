"""Shared by the tests: datasets, comparisons, child interpreters and restricted hosts."""
