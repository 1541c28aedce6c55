"""`Graph -> Graph`: the rewrites that every target shares."""
