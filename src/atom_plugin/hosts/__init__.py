"""A thin shell for each host, and what the shells share."""
