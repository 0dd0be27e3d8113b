"""Alembic migrations. They are packages so that the wheel carries them."""
