"""Reading files and rows: the text of each, and the parts that could not be read."""
