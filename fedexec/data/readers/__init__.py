"""One reader for each format. Each yields `Batch`es, and raises `Fault`s."""
