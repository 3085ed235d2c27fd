"""Reading the files that people save. Every command takes its rows from `examples.py`.

A container (a table, JSON, a workbook, Parquet, a tar shard, a text database) becomes records,
`tables.py` finds the column of each role among them, and `examples.py` reads the cells.
"""
