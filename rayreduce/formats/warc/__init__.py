"""Web archives, through warcio."""
