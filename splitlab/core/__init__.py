"""What every helper shares: the graph walk, nests, errors, private torch names and the plot style."""
