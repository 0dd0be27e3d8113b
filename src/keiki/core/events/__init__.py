"""What happened to each sandbox, and the webhooks that are told."""
