"""Certificates: the authority, its members, and revocation."""
