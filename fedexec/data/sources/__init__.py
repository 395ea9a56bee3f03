"""The ways in which a site lays out its clients: a folder, one file, or a loader."""
