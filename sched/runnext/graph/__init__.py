"""Programs: graphs of array ops that hold no data, with their fusion and their memory plan."""
