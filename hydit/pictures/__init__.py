"""Reading users' pictures, and writing hydit's with their settings."""

from hydit.pictures.png import FORMAT, HEADER_BYTES, KEY, NOTICE, Picture, numbered, read_settings
from hydit.pictures.saver import Saver

__all__ = ["FORMAT", "HEADER_BYTES", "KEY", "NOTICE", "Picture", "Saver", "numbered", "read_settings"]
