"""Plans federated work, and runs it in stages: one pass over the clients each."""
