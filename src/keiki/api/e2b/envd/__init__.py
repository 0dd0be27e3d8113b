"""envd: the API that E2B serves from inside each sandbox, and Keiki from outside."""
