"""The files and folders that several kinds of save share, and how a save is committed."""
