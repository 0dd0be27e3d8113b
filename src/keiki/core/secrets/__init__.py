"""Values that are added to a sandbox's requests after they have left it."""
