"""What a site is asked to run, and what it decides."""
