"""The SQLite database in the data folder. Rows in, rows out; every call blocks."""

from keiki.store.access import AccessTables
from keiki.store.database import Database
from keiki.store.state import Batch, Row, StateTables

__all__ = ["AccessTables", "Batch", "Database", "Row", "StateTables"]
