"""A site's data: who its clients are, and how their files become datasets."""
