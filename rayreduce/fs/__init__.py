"""Files, wherever they are stored."""
