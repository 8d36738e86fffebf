"""The documents that commands print as JSON. Nothing here lays anything out."""
