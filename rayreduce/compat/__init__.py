"""Jobs written for other engines, each translated into an ordinary job."""
