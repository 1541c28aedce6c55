"""Functions that move, pick or repeat elements without computing with them."""
