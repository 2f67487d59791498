"""A worker's set-up, queue ends, fetcher and pacing. The trainer needs only `config` from here."""
