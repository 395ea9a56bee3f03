"""What `min_people` means for a statistic: whom a site withholds, and what it gives in groups."""
