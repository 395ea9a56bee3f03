"""The site's side of `fedexec.stats`: what a client adds to a statistic, and what may leave."""
