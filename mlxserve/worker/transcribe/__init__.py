"""Speech to text: the commit queue, and the two kinds of decoder behind it."""
