"""Reading the text files that people save: delimited tables, JSON and JSON Lines."""
