"""Records `F.scan` as one loop, once its first steps show that the rest would repeat them."""
