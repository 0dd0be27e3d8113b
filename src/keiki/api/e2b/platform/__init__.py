"""The platform API: sandboxes and snapshots, behind an API key."""
