"""Who may connect, what may run, and what may leave a site."""
